"""Shared by the tests that hold the command against ONNX Runtime. TRACT_QUANT names the binary."""

import json
import os
import subprocess

import numpy as np
import onnxruntime as ort
import pytest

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
    def theirs(model, feed, exact=False, level="ORT_ENABLE_ALL"):
        """With `exact`, ONNX Runtime optimizes nothing. It then expands our weights and keeps activations in float."""
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_DISABLE_ALL" if exact else level)
        options.intra_op_num_threads = 1
        session = ort.InferenceSession(model, options)
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))

    def at_every_level(self, model, feed, rounding=0.03):
        """Holds each optimization level to the outputs of none, up to int8's `rounding`, and returns those."""
        expanded = self.theirs(model, feed, exact=True)
        for level in ["ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"]:
            assert self.error(expanded, self.theirs(model, feed, level=level)) < rounding, level
        return expanded

    @staticmethod
    def error(expected, found):
        assert [(k, v.shape, v.dtype) for k, v in expected.items()] == [(k, v.shape, v.dtype) for k, v in found.items()]
        pairs = [(expected[key].astype(np.float64), found[key].astype(np.float64)) for key in expected]
        return np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])


@pytest.fixture
def judge(tmp_path):
    return Judge(tmp_path)
