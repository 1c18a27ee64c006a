"""`routed-experts inspect`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from .._model.layout import MoeLayout
from .failure import FAILED, FAILURES, FOUND_PROBLEMS, about, describe
from .files import SavedReply, read_replies
from .findings import Findings, examine
from .heatmap import TotalLoad, draw_in_terminal
from .output import replacing
from .plot import require_matplotlib, write_plot
from .progress import Progress
from .reading import choices_of, layout_of, selected

_PROBLEMS_SHOWN = 20


@dataclass
class _Outcome:
    label: str
    choice: int | None
    result: Findings | str
    """The findings, or why there are none."""


def run(args: Namespace) -> int:
    layout = layout_of(args)
    if args.plot:
        require_matplotlib()
    status, entries, total = 0, [], TotalLoad()
    with Progress(args.files) as progress:
        for outcome in _inspect_files(args, layout, progress):
            progress.hide()
            result = outcome.result
            if isinstance(result, str):
                status = FAILED
                print(f"routed-experts: {result}", file=sys.stderr)
            else:
                status = max(status, 0 if result.report.ok else FOUND_PROBLEMS)
                total.add(result.load, result.layout.top_k)
                if not args.json:
                    print(_describe(result))
            if args.json:
                details = {"ok": False, "error": result} if isinstance(result, str) else result.as_json()
                entries.append({"file": outcome.label, "choice": outcome.choice, **details})
            progress.show()
    if args.json:
        print(json.dumps(entries))
    else:
        for load in total.by_model():
            print(f"\n{draw_in_terminal(load)}")
    if args.plot and total.by_model():
        with replacing(args.plot, args.files) as file:
            write_plot(total.by_model(), file, args.plot.suffix)
    return status


def _inspect_files(args: Namespace, layout: MoeLayout | None, progress: Progress) -> Iterator[_Outcome]:
    for name in args.files:
        try:
            for saved in selected(read_replies(name, progress.advance), args.reply):
                yield from _inspect_reply(saved, args, layout)
        except FAILURES as error:
            yield _Outcome(name, None, describe(error))


def _inspect_reply(saved: SavedReply, args: Namespace, layout: MoeLayout | None) -> Iterator[_Outcome]:
    try:
        with about(saved.label):
            reply = saved.load()
            choices = choices_of(reply) if args.choice is None else [args.choice]
    except FAILURES as error:
        yield _Outcome(saved.label, None, describe(error))
        return
    for choice in choices:
        label = saved.label if choices == [0] else f"{saved.label} choice {choice}"
        result: Findings | str
        try:
            with about(label):
                result = examine(label, reply, choice, args, layout)
        except FAILURES as error:
            result = describe(error)
        yield _Outcome(saved.label, choice, result)


def _describe(findings: Findings) -> str:
    layout, problems = findings.layout, findings.report.problems
    verdict = f"{len(problems) or 'no'} problem{'s' * (len(problems) != 1)}"
    lines = [findings.decoded.summary(), f"  coverage {findings.report.coverage:.1%}, {verdict}"]
    if findings.is_layout_inferred:
        dense = f" and dense layers {list(layout.dense_layers)}" if layout.dense_layers else ""
        lines[-1] += f" (assuming {layout.num_experts} experts{dense}; --config checks that)"
    lines += [f"  - {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - _PROBLEMS_SHOWN} more, which --json lists")
    return "\n".join(lines)
