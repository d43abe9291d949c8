"""The tags with which a client passes a new socket to the launcher or to a workspace."""

# To the launcher. A workspace is a fork if it also receives a socket that leads to its parent.
VERIFIER, WORKSPACE, HIDE = b"v", b"w", b"h"
# To a workspace. An export sends its files to a fork; an idle workspace has no shell server.
SHELL, EXPORT, EXPORT_IDLE = b"s", b"e", b"i"
