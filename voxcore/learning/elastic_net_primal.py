"""The elastic-net path by Newton's method on the non-zero coefficients.

This serves where the dual does not: the lasso, whose dual is not smooth, and data with more samples
than voxels. While no coefficient changes sign the objective is smooth, so a step solves its
quadratic model over the active voxels, dropping each one that reaches zero.
"""

import numpy as np

from voxcore.learning.elastic_net_rows import (
    SparsePath,
    appended,
    kernel,
    new_path,
    select,
)
from voxcore.learning.elastic_net_screen import new_screen, rescreen

_MAX_STEPS = 500
_DAMPING = 1e-9  # duplicated voxels leave the lasso's Hessian singular


@kernel
def _solve(hessian: np.ndarray, gradient: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The Newton step in the `free` variables, by Cholesky; zero in the others."""
    index = np.flatnonzero(free)
    k = len(index)
    factor, solved = np.empty((k, k)), np.empty(k)
    for a in range(k):
        for b in range(a + 1):
            value = hessian[index[a], index[b]]
            for c in range(b):
                value -= factor[a, c] * factor[b, c]
            factor[a, b] = value / factor[b, b] if b < a else np.sqrt(max(value, 1e-18))
        value = -gradient[index[a]]
        for c in range(a):
            value -= factor[a, c] * solved[c]
        solved[a] = value / factor[a, a]
    step = np.zeros(len(free))
    for a in range(k - 1, -1, -1):
        step[index[a]] = value = solved[a] / factor[a, a]
        for c in range(a):
            solved[c] -= factor[a, c] * value
    return step


@kernel
def _signed_step(
    hessian: np.ndarray, gradient: np.ndarray, beta: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Descend the quadratic model, keeping signs × beta ≥ 0. Returns the new beta."""
    k = len(beta)
    target, slope, free = beta.copy(), gradient.copy(), np.ones(k, np.bool_)
    while True:
        step = _solve(hessian, slope, free)
        fraction = 1.0
        for a in range(k):
            if signs[a] * step[a] < 0:
                fraction = min(fraction, -target[a] / step[a])
        for a in range(k):
            if signs[a] * step[a] < 0 and -target[a] / step[a] <= fraction * (1 + 1e-12):
                target[a], free[a] = 0.0, False
            else:
                target[a] += fraction * step[a]
            slope[a] *= 1 - fraction
        if fraction >= 1:
            return target


@kernel
def _objective(odds: np.ndarray, y: np.ndarray, beta: np.ndarray, l1: float, l2: float) -> float:
    value = 0.0
    for i in range(len(y)):
        wrong = odds[i] * (1 - 2 * y[i])
        value += (max(wrong, 0.0) + np.log1p(np.exp(-abs(wrong)))) / len(y)
    for a in range(1, len(beta)):
        value += l1 * abs(beta[a]) + l2 * beta[a] ** 2 / 2
    return value


@kernel
def primal_path(
    rows: np.ndarray, y: np.ndarray, lambdas: np.ndarray, l1_ratio: float, tol: float
) -> SparsePath:
    """As `dual_path`, for any l1_ratio; tol bounds the optimality conditions, relative to λ."""
    n, p = len(y), len(rows) - 1
    screen = new_screen(rows)
    residual, exact_residual = np.zeros(rows.shape[1], np.float32), np.zeros(n)
    over, products = np.empty(p + 8, np.int32), np.empty(p + 8, np.float32)
    every_beta, active, n_active = np.zeros(p), np.empty(p, np.int32), 0
    intercept = np.log(y.mean() / (1 - y.mean()))
    odds, root_weight = np.full(n, intercept), np.zeros(n)
    intercepts, starts, ids, coefs = new_path(len(lambdas))

    for step in range(len(lambdas)):
        l1, l2 = lambdas[step] * l1_ratio, lambdas[step] * (1 - l1_ratio)
        slack = tol * min(lambdas[step], 0.01)
        converged = False
        for attempt in range(_MAX_STEPS):
            for i in range(n):
                probability = 1 / (1 + np.exp(-max(odds[i], -500.0)))
                residual[i] = exact_residual[i] = y[i] - probability
                root_weight[i] = np.sqrt(max(probability * (1 - probability), 1e-12) / n)
            k = n_active
            if attempt > 0:  # the first step follows the path with the voxels that it has
                rescreen(rows, screen, residual, n * l1, products)
                bar = n * (l1 * 1.000001 + slack)
                count = select(rows, screen[0][-1], screen[1][-1], residual, bar, over, products)
                entering = 0
                for a in range(count):
                    if every_beta[over[a]] == 0:
                        over[entering], products[entering] = over[a], abs(products[a])
                        entering += 1
                for _ in range(min(entering, n)):  # the worst offenders first
                    best = np.argmax(products[:entering])
                    active[k], products[best] = over[best], 0
                    k += 1

            design, beta, signs = np.ones((k + 1, n)), np.empty(k + 1), np.zeros(k + 1)
            beta[0] = intercept
            for a in range(k):
                beta[a + 1] = every_beta[active[a]]
                for i in range(n):
                    design[a + 1, i] = rows[active[a], i]
            gradient = design @ exact_residual
            gradient[0] /= -n
            worst = abs(gradient[0])
            for a in range(1, k + 1):
                if l1 > 0:
                    signs[a] = np.sign(beta[a] if beta[a] != 0 else gradient[a])
                gradient[a] = l1 * signs[a] + l2 * beta[a] - gradient[a] / n
                at_bound = beta[a] == 0 and l1 > 0
                worst = max(worst, -signs[a] * gradient[a] if at_bound else abs(gradient[a]))
            if attempt > 0 and worst < slack:
                converged = True
                break

            weighted = design * root_weight
            hessian = weighted @ weighted.T
            for a in range(1, k + 1):
                hessian[a, a] += l2 + _DAMPING * hessian[a, a]
            target = _signed_step(hessian, gradient, beta, signs)
            before = _objective(odds, y, beta, l1, l2)
            for _ in range(40):
                odds = target @ design
                if _objective(odds, y, target, l1, l2) <= before * (1 + 1e-12):
                    break
                target = (target + beta) / 2
            intercept, n_active = target[0], 0
            for a in range(k):
                every_beta[active[a]] = target[a + 1]
                if target[a + 1] != 0:
                    active[n_active] = active[a]
                    n_active += 1

        if not converged:
            return intercepts[:step], starts, ids, coefs
        intercepts[step] = intercept
        starts[step + 1] = starts[step] + n_active
        for a in range(n_active):
            products[a] = every_beta[active[a]]
        ids = appended(ids, starts[step], active, n_active)
        coefs = appended(coefs, starts[step], products, n_active)
    return intercepts, starts, ids, coefs
