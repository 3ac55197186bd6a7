"""What can go wrong between a job and its GPU."""

from keyvouch_attest.errors import InputError, KeyvouchError, VerificationError


class GpuError(KeyvouchError):
    """The base of the errors below."""


class NoMockGpu(GpuError, InputError):
    """No mock GPU stands behind this job's evidence."""


class GpuNotAttested(GpuError, VerificationError):
    """The device is not the one that the broker accepted, or was shown no proof that it is."""


class GpuFull(GpuError):
    """The device has too little memory left. The channel stays open."""


class BadHandle(GpuError, InputError):
    """The handle was freed, or belongs to another channel. The channel stays open."""


class BadOperand(GpuError, InputError):
    """The device cannot take this type or shape. The channel stays open."""


class ChannelClosed(GpuError):
    """The channel has ended for good, and its allocations with it."""


class ChannelTampered(ChannelClosed, VerificationError):
    """A buffer or a doorbell was not what the other side sent."""


class GpuLost(ChannelClosed):
    """The other side has hung up or died."""


class GpuStalled(ChannelClosed):
    """Nothing authentic arrived in time."""
