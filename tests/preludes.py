"""Changes the world of the plugin's process, by code that runs in it before the plugin does."""

RESOLVER = """
import socket
def resolve(host, port, *more, real=socket.getaddrinfo, **options):
    return real("127.0.0.1", port if host == "127.0.0.1" else {api_port}, *more, **options)
socket.getaddrinfo = resolve
"""
NO_CAPABILITIES = """
import ctypes, struct
assert ctypes.CDLL(None).capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0
"""


def run_first(rig, code):
    """This and rig.set_constants replace each other."""
    rig.set_constants()
    python, flag, program = rig.command
    rig.command = [python, flag, code + program]


def resolve_every_host_to_the_api_server(rig):
    """So a test may use any name or address, and nothing leaves this machine."""
    run_first(rig, RESOLVER.format(api_port=rig.api.port))


def drop_capabilities(rig):
    """Then a file's mode binds even root."""
    run_first(rig, NO_CAPABILITIES)
