import itertools

import pytest

from attnbench.config.schema import MeasureSettings
from attnbench.timing.timer import time_window, warm_up

SETTINGS = MeasureSettings(seconds=1.0, min_steps=10)


class FakeDevice:
    """A clock whose host launches a step in a millisecond and runs ahead of the work."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.waits = self.steps = 0

    def drive(self, generator, step_seconds):
        try:
            for seconds in step_seconds:
                next(generator)
                self.steps += 1
                self.now += 0.001
                self.busy_until = max(self.busy_until, self.now - 0.001) + seconds
        except StopIteration as stop:
            return stop.value

    def glance(self, expected):
        return self.now

    def settled(self):
        self.waits += 1
        self.now = max(self.now, self.busy_until)
        return self.now

    def mark(self):
        return max(self.now, self.busy_until)

    def passed(self, mark):
        return mark <= self.now

    def between(self, first, second):
        return (second - first) * 1000


def test_a_window_times_the_device_and_waits_for_it_only_at_its_ends():
    device = FakeDevice()
    window = device.drive(time_window(device, SETTINGS, 0.05), itertools.repeat(0.05))
    assert len(window.step_ms) / window.seconds == pytest.approx(20)
    assert window.step_ms == pytest.approx([50] * len(window.step_ms))
    assert 1 <= window.seconds <= 2.1
    assert device.waits == 2


@pytest.mark.parametrize(("step", "in_the_warm_up"), [(0.002, 0.003), (0.005, 0.006), (0.001, 0.002)])
@pytest.mark.parametrize("first", [1, 10])
def test_a_host_that_runs_ahead_does_not_queue_a_second_window(step, in_the_warm_up, first):
    device = FakeDevice()
    times = itertools.chain([first * step], itertools.repeat(step))
    window = device.drive(time_window(device, SETTINGS, in_the_warm_up), times)
    assert 1 <= window.seconds <= 1.15
    assert device.waits == 2


def test_a_stall_counts():
    device = FakeDevice()
    window = device.drive(time_window(device, SETTINGS, 0.5), itertools.chain([0.5, 5.5], itertools.repeat(0.5)))
    assert (len(window.step_ms), window.seconds, max(window.step_ms)) == pytest.approx((10, 10, 5500))


def test_the_warm_up_outlasts_compiling_and_a_slow_start():
    device = FakeDevice()
    times = itertools.chain([0.02] * 5, [9], [0.08, 0.06, 0.04, 0.03], itertools.repeat(0.02))
    warm = device.drive(warm_up(device, SETTINGS, lambda: int(device.steps >= 6)), times)
    assert warm.steady
    assert warm.steps > 10
    assert warm.step_seconds == pytest.approx(0.02)


def test_the_warm_up_gives_up_on_times_that_never_settle():
    device = FakeDevice()
    warm = device.drive(warm_up(device, SETTINGS, lambda: 0), (0.01 * 1.1**n for n in itertools.count()))
    assert not warm.steady
    assert device.now < 4
