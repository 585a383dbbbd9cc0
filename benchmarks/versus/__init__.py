"""manylora's server beside vLLM's: one GPU, the same files, and the same HTTP client.

- `rows.py`: what is measured
- `files.py`: the model folders and adapters that both servers read
- `sides.py`: each server's flags for some rows
- `memory.py`: which servers fit on the GPU together
- `servers.py`: starting and ending their processes
- `measure.py`: one row on one running server
- `comparison.py`: all of that in order
- `results.py` and `plot.py`: the JSON file of all runs, its table and its picture
"""
