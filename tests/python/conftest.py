"""Shared by the tests that hold the command against ONNX Runtime. TRACT_QUANT names the binary."""

import json
import os
import subprocess

import numpy as np
import onnxruntime as ort
import pytest

import onnx

ort.set_default_logger_severity(3)


class Judge:
    def __init__(self, folder):
        self.folder = folder

    def command(self, *args):
        done = subprocess.run([os.environ["TRACT_QUANT"], *map(str, args), "--json"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refuses(self, args, *causes):
        before = set(self.folder.iterdir())
        done = subprocess.run([os.environ["TRACT_QUANT"], *map(str, args)], capture_output=True, text=True)
        assert done.returncode == 1 and all(cause in done.stderr for cause in causes), done.stderr
        assert set(self.folder.iterdir()) == before

    def ours(self, model, feed, *flags):
        np.savez(self.folder / "in.npz", **feed)
        self.command("run", model, "--input", self.folder / "in.npz", "--output", self.folder / "out.npz", *flags)
        return dict(np.load(self.folder / "out.npz"))

    @staticmethod
    def theirs(model, feed, exact=False):
        """With `exact`, ONNX Runtime fuses nothing, expands the weights and keeps the activations in float."""
        proto = onnx.load(model)
        graphs = [proto.graph] if exact else []
        for attribute in (attribute for graph in graphs for node in graph.node for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
            elif attribute.HasField("g"):
                graphs.append(attribute.g)
        options = ort.SessionOptions()
        if exact:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(proto.SerializeToString(), options)
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))

    @staticmethod
    def error(expected, found):
        assert [(k, v.shape, v.dtype) for k, v in expected.items()] == [(k, v.shape, v.dtype) for k, v in found.items()]
        pairs = [(expected[key].astype(np.float64), found[key].astype(np.float64)) for key in expected]
        return np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])


@pytest.fixture
def judge(tmp_path):
    return Judge(tmp_path)
