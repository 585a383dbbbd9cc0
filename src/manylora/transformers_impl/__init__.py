"""`--model-impl transformers`: transformers' own model code, on our attention and linear layers.

`tracing` finds the model's spec without weights, `decoder` runs it, and `self_check` compares it
with the untouched model at the start.
"""
