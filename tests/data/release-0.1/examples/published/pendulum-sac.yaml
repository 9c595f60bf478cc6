algo: sac
env: Pendulum-v1
steps: 20000
model.hidden: [128, 128]
