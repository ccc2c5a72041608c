"""Runs R's glmnet on our arrays, and measures how exact a path is. Tests use it too."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage, sparse

from voxcore.learning.elastic_net import ElasticNetPath


def run_r(code: str, **arrays: np.ndarray) -> list[np.ndarray]:
    """Run R code that sees the arrays by name; return whatever it passes to `emit`, flattened."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            'out <- file("out", "wb")',
            "emit <- function(x) writeBin(c(length(x), as.double(x)), out)",
        ]
        for name, array in arrays.items():
            np.asarray(array, float).T.tofile(Path(folder, name))
            lines.append(f'{name} <- readBin("{name}", "double", {np.size(array)})')
            if np.ndim(array) > 1:
                lines.append(f"dim({name}) <- c{np.shape(array)}")
        script = "\n".join([*lines, code, "close(out)"])
        Path(folder, "peer.R").write_text(script, encoding="utf-8")
        subprocess.run(["Rscript", "peer.R"], cwd=folder, check=True)
        stream = np.fromfile(Path(folder, "out"))
    results = []
    while len(stream):
        results.append(stream[1 : 1 + int(stream[0])])
        stream = stream[1 + int(stream[0]) :]
    return results


def load_glmnet(thresh: float) -> str:
    """R code that loads glmnet with this tolerance, which version 5 moved out of the arguments."""
    return f"""suppressMessages(library(glmnet))
        if (packageVersion("glmnet") >= "5") {{
            glmnet.control(thresh = {thresh}, maxit = 1e7)
        }} else {{
            glmnet <- function(...) glmnet::glmnet(..., thresh = {thresh}, maxit = 1e7)
            cv.glmnet <- function(...) glmnet::cv.glmnet(..., thresh = {thresh}, maxit = 1e7)
        }}
        """


def glmnet_paths(
    cases: list[tuple[np.ndarray, np.ndarray, float]], repeats: int = 1, thresh: float = 1e-7
) -> list[tuple[ElasticNetPath, float]]:
    """For each (X, y, α): glmnet's path and its best CPU time in seconds, by one start of R."""
    code = [load_glmnet(thresh)]
    arrays: dict[str, np.ndarray] = {}
    for k, (X, y, alpha) in enumerate(cases):
        arrays |= {f"X{k}": X, f"y{k}": y}
        code.append(f"""
            times <- replicate({repeats}, sum(system.time(
                fit <<- glmnet(X{k}, y{k}, family = "binomial", alpha = {alpha}), FALSE)[1:2]))
            for (x in list(fit$lambda, fit$a0, fit$beta@x, fit$beta@i, fit$beta@p, min(times)))
                emit(x)""")
    out = run_r("\n".join(code), **arrays)
    paths = []
    for k, (X, y, _) in enumerate(cases):
        lambdas, intercepts, values, ids, starts, time = out[6 * k : 6 * k + 6]
        shape = len(lambdas), X.shape[1]
        coefs = sparse.csr_array((values, ids.astype(int), starts.astype(int)), shape)
        paths.append((ElasticNetPath(lambdas, intercepts, coefs, np.unique(y)), time[0]))
    return paths


def standardised_coefs(X: np.ndarray, path: ElasticNetPath) -> np.ndarray:
    return sparse.csr_array(path.coefs).toarray() * X.std(axis=0)


def objective(X: np.ndarray, y: np.ndarray, path: ElasticNetPath, alpha: float) -> np.ndarray:
    beta, odds = standardised_coefs(X, path), path.decision_function(X).T
    penalty = alpha * np.abs(beta).sum(axis=1) + (1 - alpha) * (beta**2).sum(axis=1) / 2
    return (np.logaddexp(0, odds) - y * odds).mean(axis=1) + path.lambdas * penalty


def violation(X: np.ndarray, y: np.ndarray, path: ElasticNetPath, alpha: float) -> np.ndarray:
    """The worst breach of the optimality conditions at each λ, relative to λ, in float64."""
    spread = X.std(axis=0)
    Z = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, spread, np.inf)
    beta, lambdas = standardised_coefs(X, path), path.lambdas[:, None]
    residual = y - (1 + np.tanh(path.decision_function(X).T / 2)) / 2
    pull = residual @ Z / len(y) - lambdas * (1 - alpha) * beta
    bar = lambdas * alpha
    breach = np.where(beta != 0, np.abs(pull - bar * np.sign(beta)), np.abs(pull) - bar)
    return np.maximum(breach.max(axis=1), np.abs(residual.mean(axis=1))) / path.lambdas


def brain_like(
    people: int = 20, shape: tuple[int, ...] = (28, 30, 25), effect: float = 0.25, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Two smooth maps a person (8 mm on a 4 mm grid), with a small region that tells them apart."""
    rng = np.random.default_rng(seed)

    def maps(count: int) -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.standard_normal((count, *shape)), (0, 0.85, 0.85, 0.85))
        return noise / noise.std()

    X, y = maps(2 * people) + np.repeat(maps(people), 2, axis=0), np.arange(2 * people) % 2.0
    X[1::2, :5, :5, :5] += 4 * effect
    return X.reshape(len(y), -1), y
