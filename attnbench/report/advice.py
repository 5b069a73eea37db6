"""What to use, and what the figures do not say."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

from attnbench import numbers
from attnbench.attention.catalog import AS_IS
from attnbench.config import roles
from attnbench.config.workloads import ScriptSettings
from attnbench.protection.rules import argument_to_allow
from attnbench.report.commands import exec_command, fit_command, what_to_fill_in
from attnbench.report.labels import cell_label, varying_by_part
from attnbench.report.script_answer import ScriptAnswer, precision_of
from attnbench.report.sheets import Sheet
from attnbench.report.table import Grid, Table
from attnbench.results.ranking import Judge, Standing, partition, ranked_speeds, standings_of
from attnbench.results.record import NOT_INSTALLED, Cell, FirstAnswer, Results, common_unit
from attnbench.results.shares import may_gain_by_cuda_graphs, other_work_share
from attnbench.results.statistics import next_look

_UNMEASURED = ("missing", "broken", "pending", "timeout")
WAITING = ("launch_bound", "input_bound")
_OWN_SLIPS = ("document_leak", "suspect_call")
_CLEARLY_LESS = 0.85
_WIDE_GAP = 0.1
_WORTH_AN_EDIT = 0.25
_SHARE_THAT_IS_NO_ESTIMATE = 0.95
_FILES_NAMED = 8
_GROUPS_WITH_COMMANDS = 6
_GROUPS_NAMED = 4  # the table shows the rest


def recommendations(results: Results, tables: list[Table]) -> dict[str, str]:
    """Say which cell to use, for each group."""
    found = standings_of(results)
    if results.kind == "fit":
        return dict.fromkeys((table.group for table in tables), "These speeds are of one training each, so no verdict.")
    return {table.group: _recommend(found.get(table.group), table, results) for table in tables}


class NextStep(NamedTuple):
    purpose: str
    code: str
    is_command: bool  # for a shell; otherwise it is Python


def next_steps(results: Results) -> dict[str, list[NextStep]]:
    """Say for each group how to train with the recommended cell."""
    found: dict[str, list[NextStep]] = defaultdict(list)
    varying = varying_by_part(results.cells)
    for group, standing in standings_of(results).items() if results.kind == "run" else ():
        cell = standing.recommended
        if not cell.config.script:
            command = fit_command(results, cell, varying[cell.part])
            found[group] += [_to_train("To train with it", command, {})] if command else []
            continue
        purposes = [("Train as before" if roles.is_unchanged(cell.config) else "To train with it", cell)]
        if lower := standing.in_lower_precision:
            purposes = [(f"In {precision_of(cell)}, as now", cell), (f"In {precision_of(lower)}", lower)]
        found[group] += [_to_train(purpose, exec_command(results, x), x.config.env) for purpose, x in purposes]
        if answer := ScriptAnswer.of(standing, results.cells):
            found[group] += [NextStep(*edit, is_command=False) for edit in answer.edits()]
        elif cell.call_to_write:
            found[group].append(NextStep("To edit the script instead, call", cell.call_to_write, is_command=False))
    return found


def _to_train(purpose: str, command: str, env: Mapping[str, str]) -> NextStep:
    return NextStep(purpose + what_to_fill_in(command, env), command, is_command=True)


@dataclass(frozen=True)
class Answer:
    groups: list[str]  # what sets apart each group that it holds for; nothing if the run has one
    advice: str
    steps: list[NextStep]
    script: ScriptAnswer | None = None

    @property
    def changes(self) -> Grid | None:
        """What each change to a script adds."""
        return self.script.grid() if self.script else None

    @property
    def text(self) -> str:
        return f"{'; '.join(self.groups)}: {self.advice}" if self.groups else self.advice


def answers(results: Results, shown: list[Sheet]) -> list[Answer]:
    """Give an answer for each group that offers a choice. A large sweep's are joined, and have no commands."""
    groups = [
        (" · ".join(filter(None, [_sheet_name(sheet) if len(shown) > 1 else "", name])), table)
        for sheet in shown
        for name, table in sheet.groups
    ]
    groups = [(name, table) for name, table in groups if len(table.rows) > 1] or (groups if len(groups) == 1 else [])
    advice, steps = recommendations(results, [table for _, table in groups]), next_steps(results)
    if len(groups) <= _GROUPS_WITH_COMMANDS:
        found = standings_of(results)
        return _among_vars(results) + [
            Answer([name] if name else [], advice[table.group], steps[table.group], _for_a_script(found, table))
            for name, table in groups
        ]
    alike = partition(groups, lambda group: advice[group[1].group])
    named = {text: [name for name, _ in own] for text, own in alike.items()}
    return _among_vars(results) + [
        Answer(names if len(names) <= _GROUPS_NAMED else [f"In {len(names)} of {len(groups)} groups"], text, [])
        for text, names in named.items()
    ]


def _among_vars(results: Results) -> list[Answer]:
    """Compare the values of a script's own arguments, each with its recommended row."""
    cells = [each.recommended for each in standings_of(results).values() if each.recommended.config.vars]
    if len(cells) < 2 or len({cell.config.script.model_dump_json() for cell in cells if cell.config.script}) > 1:
        return []
    if common_unit(cells) != "tokens":
        return [Answer([], "The values of vars are not compared, since the tokens of their steps are not known.", [])]
    best, *others = sorted(cells, key=lambda cell: -geometric_mean(ranked_speeds(cell, "tokens")))
    keys = [key for key in best.config.vars if any(x.config.vars.get(key) != best.config.vars[key] for x in others)]

    def name(cell: Cell) -> str:
        return " ".join(f"{key}={cell.config.vars.get(key)}" for key in keys)

    judge, gains = Judge(results.cells, results.measure.trials, results.method), []
    for cell in others[:_GROUPS_NAMED]:
        estimate = judge(best, cell, len(others))
        doubt = {"faster": "", None: ", in one trial"}.get(estimate.verdict, ", which may be chance")
        gains.append(f"{estimate.ratio:.2f}× as many as {name(cell)}{doubt}")
    text = (
        f"{name(best)} trains on the most tokens a second: {'; '.join(gains)}. Another batch size, length or model "
        "is another training, so compare the losses too."
    )
    return [Answer([], text, [_to_train("To train so", exec_command(results, best), best.config.env)])]


def _for_a_script(standings: Mapping[str, Standing], table: Table) -> ScriptAnswer | None:
    standing = standings.get(table.group)
    return ScriptAnswer.of(standing, [row.cell for row in table.rows]) if standing else None


def _sheet_name(sheet: Sheet) -> str:
    parts = {row.cell.part for row in sheet.table.rows}
    return (parts.pop() or sheet.table.title) if len(parts) == 1 else ""


def _recommend(standing: Standing | None, table: Table, results: Results) -> str:
    cells, left_out = [row.cell for row in table.rows], results.left_out
    sentences = ["No cell was measured."]
    if standing:
        chosen = standing.recommended
        sentences = _which_to_use(standing, table, wants_trials=results.measure.trials > 1)
        answer = ScriptAnswer.of(standing, cells)
        chosen = answer.fastest if answer else chosen
        cost = _cost_of_an_own_cause(chosen, cells)
        if answer:
            sentences = answer.sentences(needs_an_edit=bool(cost))
        elif left_out and len(cells) == 1 and roles.is_unchanged(chosen.config):
            sentences = [f"Use {AS_IS}. No backend that is installed can beat it, and the notes say why."]
        sentences += _different_functions(standing, table)
        if standing.best.is_fragile:
            sentences.append(f"{standing.best.config.attention_name} is fragile: see the findings.")
        if "mask as pattern" in chosen.remarks and chosen.vs_baseline and chosen.vs_baseline.verdict == "faster":
            sentences.append("It does without the mask tensor, which only says what a kernel can be told directly.")
        if any(finding.kind == "swapped_axes" for finding in chosen.findings):
            sentences.append("But first see the findings: the model seems to mix up its heads and its tokens.")
        elif any(finding.kind in _OWN_SLIPS for cell in cells for finding in cell.findings):
            sentences.append("But first see the findings: the training itself seems to be wrong, with any backend.")
        elif cost:
            sentences.append(f"But an edit of your own could save {cost:.0%} of its time: see the findings.")
        if chosen.not_swapped:
            sentences.append("Some of its attention cannot be swapped as it is written, so more may be gained there.")
        if chosen.compile and (steps := chosen.compile.break_even_steps):
            sentences.append(f"Compiling pays for itself after {numbers.roughly(steps)} steps.")
        sentences += _held_back(standing, table)
        if any(trial.noise for cell in cells for trial in cell.trials):
            sentences.append("Some trials were disturbed, so repeat this on a quiet GPU.")
    unmeasured = list(dict.fromkeys(f"{_unmeasured_name(c)} ({c.status})" for c in cells if c.status in _UNMEASURED))
    if unmeasured := unmeasured + [f"{name} (not in this run)" for name in _absent_rivals(cells, left_out)]:
        sentences.append(f"Not measured: {', '.join(unmeasured)}.")
    return " ".join(sentences)


def _unmeasured_name(cell: Cell) -> str:
    """A backend that is missing lacks all its rows. One of a script's rows may lack only its turn."""
    is_one_row = cell.config.script and cell.status in ("pending", "timeout")
    return cell_label(cell.config, []) if is_one_row else cell.config.attention_name


def _cost_of_an_own_cause(chosen: Cell, cells: list[Cell]) -> float | None:
    """Give the largest share of a script's time that a finding could save, if that belongs into the answer."""
    if not chosen.habits:
        return None
    # Some causes are only looked for in the script as it is. But its wait for the host is what a row may have mended.
    settled = {"launch_bound", *(finding.kind for finding in chosen.findings)}
    inherited = [x for cell in cells if cell.id == chosen.baseline for x in cell.findings if x.kind not in settled]
    cost = max((finding.cost or 0 for finding in (*chosen.findings, *inherited)), default=0)
    return cost if cost > _WORTH_AN_EDIT else None


def _which_to_use(standing: Standing, table: Table, *, wants_trials: bool) -> list[str]:
    chosen = standing.recommended
    name, fastest = (cell_label(cell.config, table.keys) for cell in (chosen, standing.best))
    stays = roles.is_unchanged(chosen.config)
    if not standing.others:
        return [f"Only {name} was measured."]
    if len(standing.best.trials) < 2:
        keep = f" Until then, keep {AS_IS}." if stays and chosen is not standing.best else ""
        if wants_trials:
            return [f"Fastest so far: {fastest}. That is no verdict; finish the run for one.{keep}"]
        return [f"Fastest in one trial: {fastest}. That is no verdict; run more trials for one.{keep}"]
    if any(trial.had_other_work for row in table.rows for trial in row.cell.trials):
        return [
            f"Use {name}. Some rows have no verdict: the script's batches differ too much in size, and from one "
            "start to the next, to give all rows the same work. Seed the order of its data."
        ]
    rivals = [cell_label(cell.config, table.keys) for cell in standing.contenders if cell is not chosen]
    if not rivals:
        return [f"Use {name}."]
    listed = ("; " if any("," in rival for rival in rivals) else ", ").join(rivals)
    return [f"Use {name}. About as fast, as far as this run can tell: {listed}.", *_wide_gap(standing)]


def _different_functions(standing: Standing, table: Table) -> list[str]:
    return [
        f"{cell_label(cell.config, table.keys)} computes a different function than the backends: {why}."
        for cell in (standing.best, *(cell for cell, _ in standing.others))
        if (why := cell.different_function)
    ]


def _wide_gap(standing: Standing) -> list[str]:
    """Warn if a row that counts as about as fast was far slower, and only noise kept it from a verdict."""
    speeds = [geometric_mean(ranked_speeds(cell, cell.unit)) for cell in standing.contenders]
    if max(speeds) <= (1 + _WIDE_GAP) * min(speeds):
        return []
    return [f"That includes a gap of over {_WIDE_GAP:.0%}, which more trials (measure.trials) could settle."]


def _absent_rivals(cells: list[Cell], left_out: Mapping[str, str]) -> list[str]:
    """Backends that often win, and that have neither a row nor their kernels in a plugin's or another library's."""
    named = {cell.config.attention_name for cell in cells}
    named |= {name for name, why in left_out.items() if why != NOT_INSTALLED}  # the notes say why
    ran = {family for cell in cells if cell.metrics and cell.profile for family in cell.profile.kernel_families}
    rivals = {name: families for cell in cells for name, families in cell.rivals.items()}
    return [name for name, families in rivals.items() if name not in named and not ran.intersection(families)]


def _held_back(standing: Standing, table: Table) -> list[str]:
    """Warn where the host sets the pace, since the ranking can then hide the best kernel."""
    waiting = [cell for cell, _ in standing.others if any(finding.kind in WAITING for finding in cell.findings)]
    measured = [cell for cell in waiting if _gpu_ms_a_unit(cell)]
    if not measured or not (leader := _gpu_ms_a_unit(standing.best)):
        return []
    cell = min(measured, key=_gpu_ms_a_unit)
    if (share := _gpu_ms_a_unit(cell) / leader) > _CLEARLY_LESS:
        return []
    return [
        f"But {cell_label(cell.config, table.keys)} needs only {share:.0%} of the fastest's GPU time, and waits for "
        f"the host: it may lead with a larger batch{' or CUDA graphs' if may_gain_by_cuda_graphs(cell) else ''}."
    ]


def _gpu_ms_a_unit(cell: Cell) -> float:
    """The kernels' time for one token or step, as the group is ranked, or 0 where that was not measured."""
    if not (cell.metrics and cell.profile and cell.profile.launches):
        return 0.0
    return cell.profile.total_ms * cell.metrics.it_per_s / cell.metrics.speed(cell.unit)


def run_notes(results: Results) -> list[str]:
    device = results.environment.device
    notes = list(dict.fromkeys(note for cell in results.cells for note in cell.notes))
    notes += _unfinished(results) + _script_notes(results)
    if shard := results.shard:
        notes.append(_shard_note(shard.merged or [shard.index], shard.count))
    if device.type == "cpu":
        scaled = " The config's `on_cpu` section scaled the run down." if results.scaled_down else ""
        notes.insert(0, f"These are CPU results, which tell nothing about a GPU.{scaled}")
    measured = {key: peak for key, peak in results.peaks.items() if peak.measured}
    if measured and any(cell.config.model and cell.metrics and cell.metrics.mfu for cell in results.cells):
        rates = ", ".join(
            f"{numbers.significant(p.flops_per_s / 1e12)} TFLOP/s in {key}" for key, p in measured.items()
        )
        notes.append(f"MFU is a share of a measured matmul ({rates}), not of a data sheet's peak.")
    if any(cell.compile and cell.compile.cached for cell in results.cells):
        notes.append("cached: an earlier run compiled this row, in those seconds. measure.cache=false compiles anew.")
    notes += _clock_notes(results)
    if any("unpadded" in cell.remarks for cell in results.cells):
        notes.append("unpadded: padding is taken out around all blocks, so these rows also have smaller MLPs.")
    if any("mask as pattern" in cell.remarks for cell in results.cells):
        notes.append(
            "mask as pattern: where a mask tensor only says what a kernel can be told directly, these rows do without "
            "it. That can be part of a gain, and reading the mask is in their time."
        )
    if any(cell.vs_baseline and cell.vs_baseline.stand_in for cell in results.cells):
        notes.append(
            "stand-in: the baseline that the config names has no result, so the first cell that has one serves."
        )
    return notes


def _clock_notes(results: Results) -> list[str]:
    measured = [cell.metrics for cell in results.cells if cell.metrics]
    if not (clocks := [metrics.sm_mhz for metrics in measured if metrics.sm_mhz]):
        return []
    ends = dict.fromkeys(f"{clock:.0f}" for clock in (min(clocks), max(clocks)))
    limits = Counter(limit for metrics in measured for limit in metrics.limited_by)
    held = "".join(f" Its {name} limited {numbers.counted(rows, 'row')}." for name, rows in limits.items())
    return [f"The GPU ran at {' to '.join(ends)} MHz.{held}"]


def _script_notes(results: Results) -> list[str]:
    if not (scripts := [cell.config.script for cell in results.cells if cell.config.script]):
        return []
    notes = [repeated_work_note(path, seconds, scripts[0]) for path, seconds in results.repeated_work.items()]
    if results.switched_off:
        notes.append(f"Switched off while the script was ranked: {', '.join(results.switched_off)}.")
    if results.protection == "none":
        notes.append("With script.protect=false, the script's files stay, from a training that was cut short.")
    trials = [trial for cell in results.cells if cell.config.script for trial in cell.trials]
    starts = [roles.settings_of_the_start(cell.config) for cell in results.cells]
    may_differ = any(start != starts[0] for start in starts)  # the rows of one command all get the same work
    if may_differ and any(trial.tokens for trial in trials) and common_unit(results.cells) == "steps":
        notes.append("Speeds are compared in steps a second, since some rows' tokens could not be counted.")
    if untimed_ms := [ms for trial in trials for ms in trial.left_out_ms]:
        telling = (cell for cell in results.cells if any(x.left_out_ms or x.left_out_every for x in cell.trials))
        shares = sorted(other_work_share(cell.trials) for cell in telling)  # a faster row leaves it a larger one
        span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1])))
        notes.append(
            f"Left out of the speeds: {numbers.counted(len(untimed_ms), 'step')} in which the script also evaluated, "
            f"sampled, saved or skipped an update. Such work has about {span} of a row's time."
        )
    if cycles := [trial.cycle for trial in trials if trial.cycle]:
        notes.append(
            f"One step in {fmean(cycles):.3g} samples, or takes much longer. The speeds are of whole such cycles."
        )
    if not trials:
        notes += map(first_answer_note, results.first_answers.values())
    rivals = {name for cell in results.cells for name in cell.rivals}
    notes += [
        f"{name} could win, but {what_to_do}" for name, what_to_do in results.to_install.items() if name in rivals
    ]
    in_the_search = [cell.config.attention_name for cell in results.cells if cell.builds_on]  # as in bf16
    listed = [x for x in results.left_out if x not in (*results.cannot_apply, *results.to_install, *in_the_search)]
    for reason, names in partition(listed, results.left_out.__getitem__).items():
        some = " with some of the commands" if any(cell.config.attention in names for cell in results.cells) else ""
        notes.append(f"No row for {', '.join(names)}{some}: {reason}.")
    if results.done_already:
        settings = ", ".join(dict.fromkeys(results.done_already.values()))
        notes.append(f"No row of its own for {settings}: the script does that already.")
    if allowed := dict.fromkeys(path for script in scripts for path in script.may_write):
        notes.append(f"What the script wrote to {', '.join(allowed)} is from a training that was cut short.")
    if made := results.files_made:
        more = f" and {len(made) - _FILES_NAMED} more, all in results.json" if len(made) > _FILES_NAMED else ""
        notes.append(f"The script made these files, which are still there: {', '.join(made[:_FILES_NAMED])}{more}.")
    return notes


def first_answer_note(answer: FirstAnswer) -> str:
    if answer.held_up:
        return f"A step takes under {numbers.significant(answer.step_ms, 2)} ms. The timing will tell how much."
    text = (
        f"A step takes about {numbers.significant(answer.step_ms, 2)} ms{', uncompiled' if answer.uncompiled else ''}."
    )
    if answer.new_shapes:
        if answer.attention_ms:
            text += f" Its attention takes {numbers.significant(answer.attention_ms, 2)} ms."
        why = "Each step so far had a new shape, which can cost far more than the step itself"
        return f"{text} {why}. The timing will tell."
    if answer.attention_ms is None or (share := answer.attention_ms / answer.step_ms) > _SHARE_THAT_IS_NO_ESTIMATE:
        return text
    if answer.written_out:
        return f"{text} Its attention is written out, and takes roughly {share:.0%} of that."
    gain = "" if answer.uncompiled else f", so no kernel can gain more than {1 / (1 - share):.2f}×"
    return f"{text} Attention is {share:.0%} of that{gain}."


def repeated_work_note(path: str, seconds: float, script: ScriptSettings) -> str:
    return (
        f"Every start of the script spends {numbers.roughly(seconds)} s making `{path}`, since its files are "
        f"thrown away. To keep that one, add before `--`: {argument_to_allow([*script.may_write, path])}"
    )


def _unfinished(results: Results) -> list[str]:
    """Note a run that lacks trials. Otherwise a row that is clearly ahead reads `undecided` for no visible reason."""
    needed = next_look(results.measure.trials, done=0)
    short = sum(cell.status == "ok" and not cell.given_up and len(cell.trials) < needed for cell in results.cells)
    if results.kind == "fit" or not short:
        return []
    return [
        f"The run is unfinished: a verdict needs {needed} trials, which {numbers.counted(short, 'row')} did not get. "
        "The same command, with the run's folder as --out, finishes it."
    ]


def _shard_note(present: list[int], count: int) -> str:
    absent = [str(index) for index in range(1, count + 1) if index not in present]
    note = f"Of {count} shards, these are not in this report: {', '.join(absent)}. " if absent else ""
    return note + (
        "Each ratio is against the baseline as its own shard timed it. Cells that share a baseline are ranked by that "
        "ratio; it/s, and the order of cells with different baselines, also compare cards and moments."
    )
