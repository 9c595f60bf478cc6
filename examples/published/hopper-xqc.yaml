algo: xqc
env: Hopper-v5
steps: 100000
