import operator

from convswap.support.timer import Spread, time_interleaved


def test_the_timer_interleaves_and_discards_the_warm_up():
    order = []
    calls = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    spreads = time_interleaved(calls, budget=0, min_rounds=3, clock=operator.call)
    assert "".join(order) == "ab" + "ba" + "ab" + "ba"
    assert spreads["a"].samples == (4, 5, 8)
    assert Spread((1.0, 2.0)).speedup_over(Spread((3.0, 6.0))).median == 3
