"""The names by which a script's processes and attnbench's recognise each other."""

ORDERS = "ATTNBENCH_ORDERS"  # a variable that says what to do. attnbench.pth does nothing without it
KEEPER = "ATTNBENCH_KEEPER"  # a variable with the keeper's process id
MARK = "attnbench-is-inside"  # in the memory map of each Python that attnbench has got into
INDUCTOR = "inductor"  # the folder of compiled code, which all starts of a command share
