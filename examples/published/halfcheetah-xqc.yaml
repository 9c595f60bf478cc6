algo: xqc
env: HalfCheetah-v5
steps: 100000
