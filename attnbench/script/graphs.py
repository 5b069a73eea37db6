"""Keeps apart what each row of one start compiles, although all share one compiler."""

from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import traced_graphs
from attnbench.attention.intercept.written_out.in_graphs import left_in_graphs
from attnbench.loop.compile_log import CompileLog
from attnbench.results.record import Compile
from attnbench.script.row import ScriptRow

_GRAPHS_OF_A_ROW = 2  # of a function without attention: one for its first shape, and one for any


class RowsGraphs:
    """Make it once the script has set its own limits for recompiling."""

    def __init__(self) -> None:
        self._limits = compat.recompile_limits()
        self._compiled: dict[str, Compile] = {}  # by `ScriptRow.graphs`

    def log_for(self, row: ScriptRow) -> CompileLog:
        """Each row gets the room for graphs that the script has, on top of those that the others have taken."""
        numbers = (int(graph.compile_id.rpartition("/")[2].partition("_")[0]) for graph in traced_graphs)
        taken = max(1 + max(numbers, default=-1), _GRAPHS_OF_A_ROW * len(self._compiled))
        compat.set_recompile_limits(*(limit + taken for limit in self._limits))
        return CompileLog(after_a_switch=bool(traced_graphs or self._compiled) and row.graphs not in self._compiled)

    def summary(self, row: ScriptRow, log: CompileLog) -> Compile:
        if row.router and left_in_graphs:  # or the row would bear a backend's name, and time the script's own lines
            where, why = left_in_graphs.popitem()
            raise UnavailableError("unsupported", f"compiled, this attention cannot be fused, since {why}").at(where)
        # Where the script compiles, graphs without attention belong to no row, as those of a compiled optimizer.
        are_shared = row.recording.compiles and row.recording.kinds
        only = {graph.compile_id for graph in traced_graphs} if are_shared else None
        self._compiled[row.graphs] = log.summary(self._compiled.get(row.graphs), only)
        return self._compiled[row.graphs].model_copy()


def spoils_the_compiler(compiled: Compile | None) -> bool:
    """Whether the next row would get this one's graphs.

    Dynamo gives up for good on a function that breaks in a loop or meets its limit, and does not trace again what lies
    between two breaks.
    """
    return bool(compiled and (compiled.breaks or compiled.back_to_eager))
