# rollick train examples/own_parts.yaml
algo: ppo
env: examples/courier.py:Courier
steps: 300000
wrappers:
  - examples/own_parts.py:Slippery: {chance: 0.1}
callback: examples/own_parts.py:stop_when_reliable
model:
  encoder: examples/own_parts.py:Encoder
  network: examples/own_parts.py:Residual
  network_args: {width: 48}
