algo: xqc
env: Walker2d-v5
steps: 100000
