"""The processes that do all work with torch, their keeper, and their messages.

The main process talks to each through a `Child` (`child.py`). A child is launched in one of two ways: forked from a
server that has imported torch (`forked.py`), or as a user's own command (`script/launch.py`). Either way, a keeper
process (`keeper.py`) stands between the two, and kills all that the child started when the main process asks or dies.
"""
