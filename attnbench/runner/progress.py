"""What a run tells whoever is watching."""

from attnbench.results.record import Cell


class Progress:
    """Tells nobody."""

    def planned(self, cells: list[Cell]) -> None:
        pass

    def stage(self, title: str, total: int | None = None) -> None:
        pass

    def finished(self, cell: Cell, outcome: str) -> None:
        pass

    def reached(self, cell: Cell, step: int, outcome: str) -> None:
        pass

    def note(self, text: str) -> None:
        pass
