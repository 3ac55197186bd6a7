import resource
import socket
import sys
from pathlib import Path

from keyvouch.mock_gpu.rack import Rack
from keyvouch.sandbox.folder import Folder

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not put plaintext on disk
Rack(Folder(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))).run(sys.stdin.fileno())
