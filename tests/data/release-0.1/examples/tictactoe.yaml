# rollick train examples/tictactoe.yaml --out runs/tictactoe
# rollick eval runs/tictactoe --best --opponent random --episodes 1000
algo: ppo
env: pettingzoo.classic.tictactoe.tictactoe:raw_env
self_play: true
steps: 1000000
model.hidden: [128, 128]
