"""The safetensors format over any binary file object, for NumPy and PyTorch."""

from keyvouch.tensors.loading import load, model_file
from keyvouch.tensors.saving import save

__all__ = ["load", "model_file", "save"]
