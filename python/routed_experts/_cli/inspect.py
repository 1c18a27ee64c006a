"""`routed-experts inspect`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from routed_experts import MoeLayout

from .failure import FAILED, FAILURES, FOUND_PROBLEMS, complain, describe
from .findings import Findings, Summary, examine, with_any_expert
from .heatmap import TotalLoad, draw_in_terminal
from .inputs.files import label_of
from .inputs.item import Item
from .layout import layout_of
from .output import printing_aside_from, refuse_if_input, writing
from .plot import require_matplotlib, write_plot
from .progress import Progress
from .reading import OpenedItem, selected
from .terminal import say


@dataclass
class _Outcome:
    label: str
    choice: int | None
    result: Findings | str
    """The findings, or why there are none."""

    def as_json(self) -> str:
        details = {"ok": False, "error": self.result} if isinstance(self.result, str) else self.result.as_json()
        return json.dumps({"file": self.label, "choice": self.choice, **details})


def run(args: Namespace) -> int:
    layout = layout_of(args)
    if args.plot:
        require_matplotlib()
        refuse_if_input(args.plot, args.files, args.config)
    total = TotalLoad()
    with printing_aside_from(args.plot):
        status = _report_each(args, layout, total)
    # The plot comes first, so that a reader such as `head` cannot end the command before it is written.
    if args.plot and total.by_model():
        with writing(args.plot) as file:
            write_plot(total.by_model(), file, args.plot.suffix)
    elif args.plot and status != FAILED:
        complain(f"{args.plot} was not written: there is no routing to draw")
    with printing_aside_from(args.plot):
        for load in [] if args.json else total.by_model():
            print(f"\n{draw_in_terminal(load)}")
    return status


def _report_each(args: Namespace, layout: MoeLayout | None, total: TotalLoad) -> int:
    """Prints each outcome as it comes, so that nothing grows with the input. Every file has at least one."""
    status, separator = 0, "["
    with Progress(args.files) as progress:
        for name in args.files:
            summary = Summary()
            for outcome in _inspect_file(name, args, layout, progress):
                progress.hide()
                result = outcome.result
                # The only item of a file has the file's own label. So does an error that ends the file early.
                is_one_of_many = summary.samples or (args.reply is None and outcome.label != label_of(name))
                is_shown = summary.add(result) if is_one_of_many else True
                if isinstance(result, str):
                    status = FAILED
                    complain(result)
                else:
                    status = max(status, 0 if result.report.ok else FOUND_PROBLEMS)
                    total.add(result.load, result.layout.top_k)
                    for line in result.as_lines() if is_shown and not args.json else []:
                        say(line)
                if args.json:
                    print(separator, outcome.as_json(), sep="", end="", flush=True)
                    separator = ", "
                progress.show()
            if summary.samples and not args.json:
                progress.hide()
                say(f"{label_of(name)}: {summary}")
    if args.json:
        print("]")
    return status


def _inspect_file(name: str, args: Namespace, layout: MoeLayout | None, progress: Progress) -> Iterator[_Outcome]:
    for item in selected(name, args.reply, progress.advance):
        yield from _inspect_item(item, args, layout)


def _inspect_item(item: Item, args: Namespace, layout: MoeLayout | None) -> Iterator[_Outcome]:
    try:
        opened = OpenedItem(item, with_any_expert(layout))
    except FAILURES as error:
        yield _Outcome(item.label, None, describe(error, item.label))
        return
    choices = opened.choices if args.choice is None else (args.choice,)
    for choice in choices:
        label = item.label if choices == (0,) else f"{item.label} choice {choice}"
        result: Findings | str
        try:
            result = examine(opened.decode(label, choice, args), layout)
            if layout is not None and result.could_be_wrapped:  # decoding with the true layout checks that
                OpenedItem(item, layout).decode(label, choice, args)
        except FAILURES as error:
            result = describe(error, label)
        yield _Outcome(item.label, choice, result)
