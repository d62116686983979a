"""Fitting the drafter's temperatures, storing them, and drafting with them."""

import json

import pytest
import torch

from checkpoints import odd_config
from rorqual.errors import ModelError
from rorqual.train.calibration import calibrate
from rorqual.train.drafting import Slots
from rorqual.train.objective import Objective
from rorqual.train.switches import Switches
from rorqual.weights.calibration import CALIBRATION, read_temperatures, write_temperatures
from trainables import random_batch, trainable


def test_calibration_undoes_a_known_temperature_and_ignores_masked_slots():
    torch.manual_seed(0)
    logits, temperatures = torch.randn(500, 3) * 2, torch.tensor([2.0, 0.5, 1.0])
    valid = torch.arange(3) < torch.randint(4, (500, 1))
    distance = torch.where(valid, 2 * (1 - logits.sigmoid()), 2)
    fitted = calibrate([Slots(valid, distance, distance, logits * temperatures)])
    assert fitted.temperatures == temperatures.tolist()
    assert fitted.error_after < 1e-6 < 0.03 < fitted.error_before  # What is left is fp32's rounding.


@torch.no_grad()
def test_temperatures_divide_the_confidence_and_nothing_else():
    model, switches = trainable(), Switches(backbone=False, draft_anchors=3)
    _, batch = random_batch(model.config, switches, [[12]], 12)
    plain = Objective(model, switches)(batch, None).slots
    model.mtp.temperatures = (2.0, 0.5, 1.0)
    scaled = Objective(model, switches)(batch, None).slots
    assert scaled.confidence.equal(plain.confidence / torch.tensor([2, 0.5, 1]))
    assert scaled.distance.equal(plain.distance)


@pytest.mark.parametrize("damage", [{"version": 2}, {"temperatures": [1, 1]}, {"temperatures": [1, 0, 1]}])
def test_the_file_is_optional_and_checked(tmp_path, damage):
    config = odd_config()
    assert read_temperatures(tmp_path, config) is None
    write_temperatures(tmp_path, [2, 0.5, 1])
    assert read_temperatures(tmp_path, config) == (2, 0.5, 1)
    (tmp_path / CALIBRATION).write_text(json.dumps(json.loads((tmp_path / CALIBRATION).read_text()) | damage))
    with pytest.raises(ModelError, match=next(iter(damage))):
        read_temperatures(tmp_path, config)
