import pytest
import torch

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.paper.spirals import experiment
from odeflow.paper.spirals.data import GRID, SCALE, WINDOW, Spirals
from odeflow.paper.spirals.rnn import NextPointRNN
from odeflow.workflows.training.loop import seeded

VELOCITY = torch.tensor([1.0, -2.0])


class SteadyMover(NextPointRNN):
    """What a perfect RNN learns of straight motion: to cover the gap that it is told, or the mean gap."""

    def __init__(self, time_gaps, kept):
        super().__init__(time_gaps)
        self.kept = kept

    def forward(self, points, gaps, state=None):
        return points + VELOCITY * (gaps[..., None] if self.time_gaps else 1 / self.kept), state


@pytest.mark.parametrize("time_gaps", [False, True])
@pytest.mark.parametrize("kept", [30, 50, 100])
def test_a_baseline_forecasts_at_the_pace_of_its_data(time_gaps, kept):
    with seeded(0):
        times = Spirals.draw(8, kept, (100, 300)).offsets / WINDOW
    future = torch.arange(WINDOW, 2 * WINDOW)
    forecast = SteadyMover(time_gaps, kept).forecast(SeriesBatch(times, times[..., None] * VELOCITY), future)
    expected = SCALE * (future / WINDOW)[:, None, None] * VELOCITY
    torch.testing.assert_close(forecast, expected.expand(-1, 8, -1), rtol=1e-5, atol=0)


def test_training_sees_one_window_and_the_forecast_stays_on_the_grid():
    with seeded(0):
        training, test = experiment._draw(30)
    assert training.offsets.shape == (30, 1000) and training.offsets.max() == WINDOW - 1
    assert (training.offsets.diff(dim=0) > 0).all()
    assert (training.start.min(), training.start.max()) == (100, 399)
    assert test.start.min() == 100 and test.start.max() + experiment.FUTURE[-1] == GRID - 1
