"""The benchmark behind `lanewise bench`. It uses Lanewise as any program would, and needs the `bench` extra.

```python
from lanewise.bench.runner import Bench
from lanewise.bench.workloads import listed

bench, jobs = Bench("cuda"), listed("gpu", only=["R", "C3"])
bench.compile(jobs, threads=8)
for job in jobs:
    print(bench.measure(job))
```
"""
