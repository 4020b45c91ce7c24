"""The suite on sparse matrices."""

from collections.abc import Iterator
from functools import partial

from benchmarks.jobs import Job, lloyd_job
from benchmarks.races import race_fits
from benchmarks.suite import Options, Row, step
from benchmarks.suites.variants import learn_in_parts
from benchmarks.timing import race
from benchmarks.workloads import Workload

TF_IDF = "tf-idf:100_000x50_000:k=50"
OTHERS = "one-hot:500_000x2000:k=20", f"hashed:20_000x{2**20}:k=20", "titles:200_000x30_000:k=100"
SMALL = "tf-idf:2000x10_000:k=8", "one-hot:300x60:k=4"
WORKLOADS = TF_IDF, "tf-idf float64:100_000x50_000:k=50", *OTHERS, *SMALL
NAMES = "cpu-auto", "cuda-array", "sklearn"


@step("sparse", *WORKLOADS)
def lloyd(workload: Workload, options: Options) -> Iterator[Row]:
    """Up to 30 iterations from the same random rows of a CSR matrix: Zipf-distributed terms with
    topics, about 100 entries a row (titles 8, one-hot 12). tf-idf is float32, the rest float64."""
    job = lloyd_job(workload.rows(), workload.k)
    yield race_fits(f"lloyd: {workload}", NAMES, options, [job], brief=(8 * job.k, 1))


@step("sparse", *WORKLOADS)
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k, random_state=0).fit(X)` on the same matrices: each library seeds and stops its
    own way."""
    job = Job(workload.rows(), workload.k, {"random_state": 0})
    yield race_fits(f"default: {workload}", NAMES, options, [job], brief=(8 * job.k, 1))


@step("sparse", TF_IDF, *OTHERS)
def minibatch(workload: Workload, options: Options) -> Iterator[Row]:
    """`MiniBatchKMeans(k, random_state=0)`: `fit`, and `partial_fit` on batches of 1,024 rows."""
    X = workload.rows()
    batches = [X[start : start + 1024] for start in range(0, workload.n, 1024)]
    for method, parts in ("fit", [X]), ("partial_fit", batches):
        yield race(
            f"minibatch {method}: {workload}",
            ["cpu-auto", "sklearn"],
            options,
            call=partial(learn_in_parts, method, parts, workload.k),
            judge=lambda model: {"inertia": -model.score(X)},
            warm_up=partial(learn_in_parts, "partial_fit", batches[:2], workload.k),
        )
