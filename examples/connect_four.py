"""A scripted opponent for PettingZoo's Connect Four: win if you can, block if you must."""

import numpy as np

LINES = (0, 1), (1, 0), (1, 1), (1, -1)


def win_or_block(obs, mask):
    board, legal = obs["observation"], np.flatnonzero(mask)
    rows = (board.sum(2) == 0).sum(0) - 1  # where a piece would land
    for plane in (0, 1):  # its own pieces, then the other side's
        for column in legal:
            if makes_four(board[:, :, plane], rows[column], column):
                return int(column)
    return int(np.random.choice(legal))


def makes_four(pieces, row, column):
    def run(down, right):
        length, y, x = 0, row + down, column + right
        while 0 <= y < pieces.shape[0] and 0 <= x < pieces.shape[1] and pieces[y, x]:
            length, y, x = length + 1, y + down, x + right
        return length

    return any(run(down, right) + run(-down, -right) >= 3 for down, right in LINES)
