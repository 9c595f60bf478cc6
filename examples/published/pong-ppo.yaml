algo: ppo
env: ALE/Pong-v5
steps: 1200000
lr_final: 0.2
clip: 0.2
minibatch: 128
epochs: 2
lam: 0.9
