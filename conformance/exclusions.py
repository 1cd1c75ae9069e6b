"""The OpInfo entries that are left aside. Every other entry counts, whether it passes or not.

A pattern matches an entry's full name, as `name` or `name.variant`.
"""

from fnmatch import fnmatchcase

EXCLUDED = {
    "random": """bernoulli cauchy exponential geometric log_normal multinomial normal normal.*
        rand_like randint randint_like randn randn_like uniform nn.functional.alpha_dropout
        nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
        nn.functional.feature_alpha_dropout.with_train nn.functional.fractional_max_pool?d
        nn.functional.rrelu""",
    "uninitialised, so random": """empty empty_like empty_permuted empty_strided new_empty
        new_empty_strided""",
    "sparse": "sparse.* to_sparse",
    "matrix factorisation": """cholesky_inverse cholesky_solve geqrf logdet lu lu_solve lu_unpack
        norm.nuc ormqr pca_lowrank pinverse svd svd_lowrank triangular_solve linalg.cholesky*
        linalg.cond linalg.det linalg.eig* linalg.householder_product linalg.inv* linalg.ldl_*
        linalg.lstsq* linalg.lu* linalg.matrix_rank* linalg.matrix_sqrth linalg.pinv* linalg.polar
        linalg.qr linalg.slogdet linalg.solve* linalg.svd* linalg.tensorinv linalg.tensorsolve""",
}


def reason_to_exclude(name: str) -> str | None:
    for reason, patterns in EXCLUDED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None
