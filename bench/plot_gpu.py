"""Draws bench_gpu's timings, from standard input. It runs in matplotlib's own environment."""

import json
import sys

import matplotlib.pyplot as plt

sizes, seconds = json.load(sys.stdin)
names = ("One core, encrypt and copy only", "Upload", "Download", "Download with out=")
styles = ({"color": "grey", "linestyle": "--"}, *({"marker": marker} for marker in "os^"))
labels = ("4 KiB", "64 KiB", "1 MiB", "16 MiB", "256 MiB")

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "keyvouch"})
figure, (rate, delay) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for name, style, times in zip(names, styles, zip(*seconds, strict=True), strict=True):
    rates = [size / time / 1e9 for size, time in zip(sizes, times, strict=True)]
    rate.plot(sizes, rates, label=name, **style)
    delay.plot(sizes, [time * 1e6 for time in times], label=name, **style)
rate.set(ylabel="GB/s", ylim=0)
delay.set(ylabel="Median time (µs)", yscale="log")
for axes in (rate, delay):
    axes.set(xscale="log", xlabel="Array size (4 KiB to 1 GiB)")
    axes.set_xticks(sizes[::2], labels)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
delay.legend()
figure.savefig(sys.argv[1], metadata={"Date": None})
