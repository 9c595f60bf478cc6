# rollick train examples/connect_four.yaml --out runs/four
# rollick eval runs/four --opponent examples/connect_four.py:win_or_block --episodes 1000
algo: ppo
env: pettingzoo.classic.connect_four.connect_four:raw_env
self_play: true
steps: 3000000
