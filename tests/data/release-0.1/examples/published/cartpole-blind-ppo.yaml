algo: ppo
env: examples/published/blind_cartpole.py:make
steps: 100000
model.memory: gru
envs_per_worker: 16
minibatch: 256
epochs: 8
gamma: 0.98
