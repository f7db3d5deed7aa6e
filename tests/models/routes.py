"""The three ways from an architecture to graphweld. Each gives a verdict, against eager PyTorch."""

import dataclasses
import functools
import json

import torch

import graphweld as gw
from tests.formats.onnx.peer import peer
from tests.torch.compiling import assert_close, compiled, nothing_in_eager

RIGHT, WRONG, REFUSED, NO_EXPORT = "right", "wrong", "refused", "no export"


@dataclasses.dataclass(frozen=True)
class Verdict:
    result: str
    note: str = ""  # shown in the table
    detail: str = ""  # shown when a test fails

    def __str__(self):
        return f"{self.result} ({self.note})" if self.note else self.result


class Trial:
    """One architecture. Its exports are kept in `folder`, and used again if they are there."""

    def __init__(self, architecture, folder):
        self.architecture, self.folder = architecture, folder
        self.module, self.calls = architecture.module(), architecture.calls()
        with torch.no_grad():
            self.expected = [self.module(*inputs) for inputs in self.calls]
        assert self.expected[0][0].float().std() > 0.01, "with such an answer, errors would not show"
        self.axes = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in architecture.inputs.items()
        }

    def onnx(self):
        """If ONNX Runtime disagrees with eager on an export at some size, the other exporter tries too."""
        exports = []
        for exporter in ("dynamo", "traced")[:: 1 if self.architecture.dynamo else -1]:
            path, failures = self._export(f"{exporter}.onnx", functools.partial(self._write_onnx, exporter))
            exports.append((path, failures, exporter))
            if not any(failures):
                break
        return self._judge(*max(exports, key=lambda export: export[1].count(None)))

    def pt2(self):
        return self._judge(*self._export("pt2", self._write_pt2))

    @torch.no_grad()
    def compile(self):
        """One graph, with no operation left to eager."""
        torch._dynamo.reset()
        try:
            with nothing_in_eager():
                actual = compiled(self.module)(*self.calls[0])
        except torch._dynamo.exc.BackendCompilerFailed as error:
            return Verdict(REFUSED, detail=_summary(error))
        except torch._dynamo.exc.TorchDynamoException as error:
            return Verdict(NO_EXPORT, detail=_summary(error))
        return self._compare([(actual, self.expected[0])], "")

    def _judge(self, path, failures, *notes):
        """One compilation must be right at every size at which the file's own runtime is."""
        calls = [at for at, failure in enumerate(failures) if not failure]
        if not calls:
            return Verdict(NO_EXPORT, detail=failures[0])
        note = ", ".join([*notes, *[f"{len(calls)} of {len(failures)} sizes"] * any(failures)])
        try:
            model = gw.compile(gw.load(path), threads=1)
            pairs = [(model(*self.calls[at]), self.expected[at]) for at in calls]
        except gw.Error as error:
            return Verdict(REFUSED, note, _summary(error))
        return self._compare(pairs, note)

    def _compare(self, pairs, note):
        try:
            for actual, expected in pairs:
                assert_close(list(actual), list(expected))
        except (AssertionError, ValueError) as error:
            return Verdict(WRONG, note, _summary(error))
        return Verdict(RIGHT, note)

    def _export(self, suffix, write):
        """The file, and for each call why the file's own runtime does not give eager's answer, or None."""
        path = self.folder / f"{self.architecture.name}.{suffix}"
        record = path.with_name(f"{path.name}.json")
        if not record.exists():
            try:
                run = write(path)
                failures = [_failure(run, *call) for call in zip(self.calls, self.expected)]
            except Exception as error:
                failures = [_summary(error)] * len(self.calls)
            record.write_text(json.dumps(failures))
        return path, json.loads(record.read_text())

    @torch.no_grad()
    def _program(self, module):
        """PyTorch keeps variable whichever of the sizes it can."""
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in self.axes.values())
        return torch.export.export(module, self.calls[0], dynamic_shapes=(shapes,))

    def _write_pt2(self, path):
        program = self._program(self.module)
        torch.export.save(program, path)
        return program.module()

    def _write_onnx(self, exporter, path):
        module = self.architecture.module(**self.architecture.for_onnx or {})  # a fresh one, as tracing may change it
        if exporter == "dynamo":
            torch.onnx.export(self._program(module), f=path, external_data=False, verbose=False)
        else:
            options = {"input_names": list(self.axes), "dynamic_axes": self.axes}
            torch.onnx.export(module, self.calls[0], path, dynamo=False, **options)
        session = peer(path)
        return lambda *inputs: session(*(x.numpy() for x in inputs))


ROUTES = {"ONNX": Trial.onnx, ".pt2": Trial.pt2, "torch.compile": Trial.compile}


@torch.no_grad()
def _failure(run, inputs, expected):
    try:
        assert_close(run(*inputs), expected)
    except Exception as error:
        return _summary(error)
    return None


def _summary(error):
    return f"{type(error).__name__}: {error}"[:1500]
