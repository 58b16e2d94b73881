import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.formats.common.names import parse_name


@pytest.mark.parametrize(
    ("name", "step", "kind", "series"),
    [
        ("last.pt", None, "unknown", "last.pt"),
        ("resnet50.pth", None, "unknown", "resnet50.pth"),
        ("yolov8n.pt", None, "unknown", "yolov8n.pt"),
        ("epoch10.pt", 10, "epoch", "epoch{epoch}.pt"),
        ("checkpoint-3.pth.tar", 3, "unknown", "checkpoint-{step}.pth.tar"),
        ("checkpoint0099.pth", 99, "unknown", "checkpoint{step}.pth"),
        ("checkpoint_2_500.pt", 500, "unknown", "checkpoint_*_{step}.pt"),
        ("40_net_G.pth", 40, "unknown", "{step}_net_G.pth"),
        ("rl_model_5000_steps.pt", 5000, "step", "rl_model_{step}_steps.pt"),
        ("model_step_10k.pt", 10000, "step", "model_step_{step}k.pt"),
        ("ep2-ba300-rank0.pt", 300, "step", "ep{epoch}-ba{step}-rank0.pt"),
        ("best_mIoU_iter_8000.pth", 8000, "step", "best_mIoU_iter_{step}.pth"),
        ("net_7_seed_42.pt", 7, "unknown", "net_{step}_seed_42.pt"),
        ("net_2024-05-01_12-30-00.pt", None, "unknown", "net_*.pt"),
        ("model_20240816_2351.pt", None, "unknown", "model_*.pt"),
        ("model_20240816_step_5.pt", 5, "step", "model_*_step_{step}.pt"),
        ("model_Aug16_23-51-00.pt", None, "unknown", "model_*.pt"),
        ("ckpt_1716900123.pt", None, "unknown", "ckpt_*.pt"),
        ("ckpt_20000000.pt", 20_000_000, "unknown", "ckpt_{step}.pt"),
        ("(9).03-09-2021(19:26).ckpt", None, "unknown", "(9).*.ckpt"),
        ("09. my_graph", None, "unknown", "09. my_graph"),
        ("model_10k.pt", 10_000, "step", "model_{step}k.pt"),
        ("model_epoch_3_loss_0.25.pt", 3, "epoch", "model_epoch_{epoch}_loss_*.pt"),
        ("model_epoch=3.ckpt", 3, "epoch", "model_epoch={epoch}.ckpt"),
        ("epoch=5-val_loss=2.77e-01-v2.ckpt", 5, "epoch", "epoch={epoch}-val_loss=*.ckpt"),
        (
            "epoch=0-step=9-val_loss=nan.ckpt",
            9,
            "step",
            "epoch={epoch}-step={step}-val_loss=*.ckpt",
        ),
        ("epoch=1-global_step=90.0.ckpt", 90, "step", "epoch={epoch}-global_step={step}.0.ckpt"),
        ("weights-improvement-03-0.76.hdf5", 3, "unknown", "weights-improvement-{step}-*.hdf5"),
        ("weights.12-0.53.hdf5", 12, "unknown", "weights.{step}-*.hdf5"),
        ("ep012-loss5.3-val_loss6.1.h5", 12, "epoch", "ep{epoch}-loss*-val_loss*.h5"),
    ],
)
def test_names(name, step, kind, series):
    parsed = parse_name(name)
    assert (parsed.step, parsed.step_kind, parsed.series) == (step, kind, series)


def test_metrics_in_a_name_keep_their_whole_label():
    parsed = parse_name("net-epoch=3-val_macro_f1=0.91-train_loss=-1.5-lr=0.1.ckpt")
    assert parsed.metrics == (("val_macro_f1", 0.91), ("train_loss", -1.5))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"-_=.k{}()e٣", "step", "epoch", "loss", "nan", "9" * 18, "1"])))
def test_any_name_gives_a_step_that_fits_the_catalog(pieces):
    step = parse_name("".join(pieces)).step
    assert step is None or 0 <= step < 2**63
