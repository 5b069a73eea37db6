"""Starts of a script that load and compile side by side. Each then sleeps at its gate until its round has come."""

from collections import deque

from attnbench import host
from attnbench.errors import InputError
from attnbench.nvml import Gpu
from attnbench.script.messages import AtGate, Raised, Recorded, RoundOrders
from attnbench.script.start import Start

_CORES_OF_A_START = 4  # with its loader's and its compiler's workers
_SHARE_OF_FREE_MEMORY = 0.9


def starts_that_fit(recorded: Recorded, running: Start, cards: list[Gpu]) -> int:
    """Ask while the start that has recorded is still running."""
    # Process groups would meet on one port. Autotuning needs a quiet card, and CUDA graphs hide a row's memory.
    if recorded.distributed or recorded.tuned_compile or any(card.is_exclusive() for card in cards):
        return 1
    rooms = [(host.available_bytes() // 2, running.host_bytes())]
    rooms += [(card.free_bytes() or 0, recorded.gpu_bytes) for card in cards]
    further = min(int(_SHARE_OF_FREE_MEMORY * free / max(1, needed)) for free, needed in rooms)
    return max(1, min(1 + further, host.cores() // _CORES_OF_A_START))


class Wave:
    def __init__(self) -> None:
        self.starts: deque[Start] = deque()
        self.most_starts = 1

    def wait_at_the_gates(self, timeout: float) -> str | None:
        """If one does not get there, give up and say why."""
        for start in self.starts:
            try:
                news = next((x for x in start.events(timeout) if isinstance(x, AtGate | Raised)), None)
            except InputError:  # the guard takes another start's new file for one of the user's
                news = None
            if start.made_a_named_file:
                self.give_up()
                return "one made a file, which the others would find"
            if not isinstance(news, AtGate):
                self.give_up()
                return f"one failed ({news.reason})" if news else "one did not get through its first steps"
        return None

    def is_next(self, orders: RoundOrders) -> bool:
        planned = self.starts[0].orders
        return planned is not None and planned.turns == orders.turns

    def release(self) -> Start | None:
        if not self.starts:
            return None
        self.starts[0].open_gate()
        return self.starts.popleft()

    def give_up(self) -> None:
        """Every later round starts alone."""
        self.close()
        self.most_starts = 1

    def close(self) -> None:
        while self.starts:
            self.starts.pop().close()
