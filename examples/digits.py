"""Trains a classifier on scikit-learn's 8 x 8 handwritten digits, which need no download."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusemlp as fm

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

net = fm.MLP(64, [128], fm.Categorical(10), seed=0)
start = time.perf_counter()
history = net.fit(X_train, y_train)

print(net)
print(f"trained {history.epochs} epochs in {time.perf_counter() - start:.2f} s")
print(f"test accuracy: {net.score(X_test, y_test):.2%}")
