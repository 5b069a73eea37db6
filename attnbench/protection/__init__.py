"""Keeps a command from changing the user's files, whatever program or library writes. It is for Linux.

A seccomp filter holds each system call that could change a file, until the command's keeper has answered it
(`requests.py`). Reading is never held, so a loader runs at its own speed. One of two mechanisms gives the answers:

- `view.py` gives the command a private view of the files, which is thrown away. It needs a mount namespace.
- `guard.py` serves where there is none. It ends the command before it changes an old file, and removes its new ones.
"""
