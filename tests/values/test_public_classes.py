"""Tools can find the source of a public class, and pickles still name it by its public name."""

import inspect
import io
import pickle
import traceback
import typing

import pytest

import routed_experts as rx

PUBLIC = {name: getattr(rx, name) for name in rx.__all__}
LAYOUT = rx.MoeLayout(1, 2, 8)
SAMPLE = rx.Sample([5, 6, 7], [[[1, 2]], [[0, 0]]])


@pytest.mark.parametrize("name", PUBLIC)
def test_the_source_and_the_type_hints_are_found(name):
    kind = "class" if inspect.isclass(PUBLIC[name]) else "def"
    assert f"{kind} {name}" in inspect.getsource(PUBLIC[name])
    assert typing.get_type_hints(PUBLIC[name]).keys() >= inspect.get_annotations(PUBLIC[name]).keys()


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps])
def test_pickles_name_only_public_classes(protocol, dumps):
    trajectory = rx.Trajectory()
    trajectory.add(SAMPLE[:2])
    sharded = rx.shard([SAMPLE[:1]], sharding=rx.Sharding(), layout=LAYOUT)
    objects = [SAMPLE, SAMPLE.routing, LAYOUT, trajectory, rx.pack([SAMPLE[:1]], layout=LAYOUT), rx.Sharding(), sharded]
    objects += [
        rx.check(SAMPLE, LAYOUT),
        rx.Problem("stuck", 0, 1, None),
        rx.diff(SAMPLE, SAMPLE),
        rx.LimitError("big"),
    ]
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name.partition(".")[0]))
            return super().find_class(module, name)

    loaded = Recorder(io.BytesIO(dumps(objects, protocol))).load()
    assert list(map(type, loaded)) == list(map(type, objects))
    ours = {pair for pair in named if pair[0].startswith("routed_experts")}
    assert ours == {("routed_experts", type(item).__name__) for item in objects}


def test_a_traceback_shows_the_public_name():
    assert traceback.format_exception_only(rx.FormatError("cut off")) == ["routed_experts.FormatError: cut off\n"]
