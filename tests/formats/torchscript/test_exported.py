"""What the ONNX exporter, `optimize_for_inference` and scripting print, against the modules' own results."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.onnx._internal.torchscript_exporter import _globals, utils

import graphweld as gw
from tests.graphs import assert_close, normal


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 4, 3), nn.Hardswish(), nn.Upsample(scale_factor=2.0), nn.MaxPool2d(4)
        self.features, self.cell = nn.Sequential(*layers), nn.LSTM(4, 5, batch_first=True)

    def forward(self, x):
        y = self.features(x)
        return self.cell(y.view(y.size(0), -1, 4))[0].softmax(1)


class Doubling(nn.Module):
    def forward(self, x):
        for _ in range(x.size(0)):
            x = x * 2 if x.sum() > 0 else x + 1
        return x


def exported(module, opset, monkeypatch):
    monkeypatch.setattr(_globals.GLOBALS, "export_onnx_opset_version", opset)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        graph, weights, _ = utils._model_to_graph(module, (torch.ones(2, 3, 6, 6),), **options)
    return gw.loads(f"Exported graph: {graph}", {name: weight.detach() for name, weight in weights.items()})


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 18])
def test_an_exported_graph_takes_any_batch(opset, monkeypatch):
    module, x = Tagger().eval(), normal(3, 3, 6, 6)
    assert_close(gw.interpret(exported(module, opset, monkeypatch), x)[0], module(torch.tensor(x)).detach())


def test_an_exported_loop_and_branch(monkeypatch):
    x = normal(3, 3, 6, 6) - 1.5
    with warnings.catch_warnings(action="ignore"):
        graph = exported(torch.jit.script(Doubling()), 13, monkeypatch)
    assert_close(gw.interpret(graph, x)[0], Doubling()(torch.tensor(x)))


def test_an_untyped_element_takes_the_rank_and_dtype_that_its_user_needs():
    text = """graph(%input:0 : Float(2, 3)):
      %/head/two : Tensor = onnx::Constant[value={2}]()
      %onnx::Reshape_2 : Tensor = onnx::Div[onnx_name="/head/Div"](%input:0, %/head/two), scope: Net::/Head::head
      %3 : Tensor = onnx::Constant[value={-1}]()
      %4 : Float(6) = onnx::Reshape(%onnx::Reshape_2, %3)
      %5 : Tensor = onnx::Constant[value= 1  2  3  4  5  6 [ CPUFloatType{6} ]]()
      %/sum : Float(device=cpu) = onnx::Add[broadcast=1](%4, %5)
      return (%/sum)"""
    x = normal(2, 3)
    assert_close(gw.interpret(gw.loads(text), x)[0], x.ravel() / 2 + np.arange(1, 7, dtype=np.float32))
    with pytest.raises(gw.Error, match=r"onnx::Fold \(line 5\)"):
        gw.loads(text.replace("= onnx::Reshape", "= onnx::Fold"))


def test_an_early_loop_counts_with_an_int():
    text = """graph(%count : Long() %go : Bool() %x : Long(2)) {
      %y : Tensor = onnx::Loop(%count, %go, %x)
        block0(%i : int, %cond : bool, %total : Tensor) {
          %next : Tensor = onnx::Add(%total, %i)
          -> (%cond, %next)
        }
      return (%y);
    }"""
    assert gw.interpret(gw.loads(text), np.array(4), np.array(True), np.array([0, 10]))[0].tolist() == [6, 16]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_graph_optimised_for_inference_runs_once_given_its_tensors():
    module, x = Tagger().eval(), normal(2, 3, 6, 6)
    with warnings.catch_warnings(action="ignore"):
        graph = torch.jit.optimize_for_inference(torch.jit.trace(module, torch.tensor(x))).graph
    convolution, cell = graph.findNode("prim::mkldnn_convolution"), graph.findNode("aten::lstm")
    weights = {convolution.inputsAt(at).debugName(): x for at, x in enumerate(module.features[0].parameters(), 1)}
    name = f"const_{cell.inputsAt(2).debugName()}"
    with pytest.raises(gw.Error, match=f"Give {name}.0"):
        gw.loads(str(graph), weights, {"x": x.shape})
    weights |= {f"{name}.{at}": weight for at, weight in enumerate(module.cell.parameters())}
    assert_close(gw.interpret(gw.loads(str(graph), weights, {"x": x.shape}), x)[0], module(torch.tensor(x)).detach())


def test_a_scripted_encoder_layer_asks_for_its_attributes():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), normal(3, 2, 8)
    with warnings.catch_warnings(action="ignore"):
        text = str(torch.jit.script(module).inlined_graph)
    weights = {**module.state_dict(), "is_causal.1": False}
    with pytest.raises(gw.Error, match=r"Fix the value of .*self_attn\.num_heads"):
        gw.loads(text, weights, {"src.1": x.shape})
    weights |= {"activation_relu_or_gelu": 1, "self_attn._qkv_same_embed_dim": True}
    weights |= {"self_attn.embed_dim": 8, "self_attn.num_heads": 2}
    assert_close(gw.interpret(gw.loads(text, weights, {"src.1": x.shape}), x)[0], module(torch.tensor(x)).detach())
