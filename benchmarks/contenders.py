"""Each solver in the races, set up by hand for each problem.

A contender takes a gallery name, a grid size and its settings, and returns a call to time. That call
returns the value as a function of states (count, d). Only the call is timed: the peers' chains and
grids are built beforehand, on the smallest domain that holds the optimal paths.
"""

import numpy as np
from scipy import sparse
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import spsolve

PUSHED_MASS_DOMAIN = np.array([1.7, 1.4])


def hjbkit(name, points):
    import hjbkit as hk

    problem = hk.gallery.get(name).problem

    def call():
        solution = hk.solve(problem, hk.Grid(points=points))
        return lambda x: solution.value(x, regime=np.arange(problem.space.regimes)[:, None]).ravel()

    return call


def _least_time(x, v, xp=np):
    side = xp.where(x + v * xp.abs(v) / 2 >= 0, 1, -1)
    return side * v + 2 * xp.sqrt(xp.maximum(side * x + v**2 / 2, 0))


def reachability(name, points, accuracy, form):
    """In float32, with local dissipation. "front" tracks the target's level set; "value" marches the value itself."""
    import hj_reachability as hj
    import jax
    import jax.numpy as jnp

    class Mass(hj.Dynamics):
        def __call__(self, state, control, disturbance, time):
            return jnp.array([state[1], control])

        def optimal_control_and_disturbance(self, state, time, slope):
            return -jnp.sign(slope[1]), 0.0

        def hamiltonian(self, state, time, value, slope):
            source = state[0] ** 2 if name == "fuller" else 0 if form == "front" else -0.5 * value
            return slope[0] * state[1] - jnp.abs(slope[1]) + source

        def partial_max_magnitudes(self, state, time, value, slope_box):
            return jnp.array([jnp.abs(state[1]), 1.0])

    box, mass = hj.sets.Box(-PUSHED_MASS_DOMAIN, PUSHED_MASS_DOMAIN), Mass("min", "max", None, None)
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, (points, points))
    level = _least_time(grid.states[..., 0], grid.states[..., 1], jnp) - 0.5
    start = 0 * level if name == "fuller" else level if form == "front" else -1.0 * (level <= 0)
    extra = {} if name == "fuller" else {"value_postprocessor": lambda t, v: jnp.minimum(v, start)}
    dissipation = hj.artificial_dissipation.local_local_lax_friedrichs
    settings = hj.SolverSettings.with_accuracy(accuracy, artificial_dissipation_scheme=dissipation, **extra)
    times = -np.linspace(0, 3.3, 34 if form == "front" else 2)

    @jax.jit
    def march(start):
        values = hj.solve(settings, mass, grid, times, start, progress_bar=False)
        if form == "value":
            return values[-1] if name == "fuller" else -values[-1]
        outside = (values[:-1] / (values[:-1] - values[1:]).clip(1e-12)).clip(0, 1)
        return jnp.exp(-0.5 * 0.1 * outside.sum(axis=0))

    compiled = march.lower(start).compile()
    return lambda: RegularGridInterpolator(
        tuple(map(np.asarray, grid.coordinate_vectors)), np.array(compiled(start), float)
    )


def quantecon(name, points, method, cells_per_step):
    """A semi-Lagrangian chain with exact steps of one length and bilinear interpolation."""
    from quantecon.markov import DiscreteDP

    axes = [np.linspace(-side, side, points) for side in PUSHED_MASS_DOMAIN]
    x, v, u = (a.ravel() for a in np.meshgrid(*axes, [-1.0, 1.0], indexing="ij"))
    dt = cells_per_step * (axes[1][1] - axes[1][0])
    feet = np.stack([x + v * dt + u * dt**2 / 2, v + u * dt])
    position = ((feet.T / PUSHED_MASS_DOMAIN + 1) / 2 * (points - 1)).T.clip(0, points - 1 - 1e-9)
    share, (i, j) = position % 1, position.astype(int)
    corners = [(a, b) for a in (0, 1) for b in (0, 1)]
    columns = np.stack([(i + a) * points + j + b for a, b in corners], axis=1)
    weights = np.stack([np.abs(1 - a - share[0]) * np.abs(1 - b - share[1]) for a, b in corners], axis=1)
    if name == "fuller":  # DiscreteDP needs some discount
        beta, reward = (1 - 1e-3 * dt, -dt / 6 * (x**2 + 4 * (x + v * dt / 2 + u * dt**2 / 8) ** 2 + feet[0] ** 2))
    else:
        beta, arrived = np.exp(-0.5 * dt), _least_time(x, v) <= 0.5
        reward = (1 - beta) * arrived
        columns[arrived] = (np.flatnonzero(arrived) // 2)[:, None]
    moves = sparse.csr_matrix((weights.ravel(), columns.ravel(), 4 * np.arange(len(x) + 1)), (len(x), points**2))
    chain = DiscreteDP(reward, moves, beta, np.arange(len(x)) // 2, np.arange(len(x)) % 2)
    start = np.zeros(points**2) if name == "fuller" else 1.0 * arrived[::2]
    # Value iteration is stopped as soon as the longest path is covered, which its own rule cannot know.
    options = {
        "vi": {"max_iter": int(3.5 / dt)},
        "mpi": {"epsilon": 1e-3, "k": 20, "max_iter": int(1 / dt) + 5},
        "pi": {"max_iter": 30},
    }

    def call():
        values = chain.solve(method, v_init=start, **options[method]).v.reshape(points, points)
        return RegularGridInterpolator(axes, -values if name == "fuller" else values)

    return call


def textbook(name, points):
    """The implicit upwind scheme with hand-derived controls and SciPy's sparse LU."""
    return {"noisy-pendulum": _pendulum, "huggett": _huggett, "merton": _merton}[name](points)


def _iterate(values, rate, improve):
    """Implicit steps of length 1000, until the change is a hundredth of the errors raced to."""
    identity = sparse.identity(len(values), format="csc")
    for _ in range(100):
        reward, generator, scale = improve(values)
        new = spsolve(((1e-3 + rate) * identity - generator).tocsc(), reward + 1e-3 * values)
        values, change = new, np.abs((new - values) / scale).max()
        if change < 1e-5:
            break
    return values


def _line(down, up):
    return sparse.diags([down[1:], -down - up, up[:-1]], [-1, 0, 1], format="csc")


def _pendulum(points):
    import jax

    import hjbkit as hk

    angle, speed = np.linspace(-np.pi, np.pi, points + 1), np.linspace(-4, 4, points)
    x, v = (a.ravel() for a in np.meshgrid(angle[:-1], speed, indexing="ij"))
    running = hk.gallery.get("noisy-pendulum").problem.objective.running
    base = np.array(jax.jit(jax.vmap(lambda x: running(x, 0.0)))(np.column_stack([x, v])), float)
    dx, dv, free, nodes = angle[1] - angle[0], speed[1] - speed[0], -np.sin(x) - 0.5 * v, np.arange(points**2)
    turning = sparse.csc_matrix((np.abs(v) / dx, (nodes, (nodes + np.sign(v).astype(int) * points) % points**2)))
    turning = turning - sparse.diags(np.abs(v) / dx)

    def improve(values):
        slopes = np.pad(np.diff(values.reshape(points, points)) / dv, [(0, 0), (1, 1)])
        back, forward = slopes[:, :-1].ravel(), slopes[:, 1:].ravel()
        u = np.where(free + forward > 0, forward, np.where(free + back < 0, back, -free))
        down, up = ((np.maximum(side * (free + u), 0) / dv + 0.125 / dv**2) * (side * v < 4) for side in (-1, 1))
        return base - u**2 / 2, _line(down, up) + turning, 2.0

    def call():
        values = _iterate(base / 0.5, 0.5, improve).reshape(points, points)
        return RegularGridInterpolator((angle, speed), np.vstack([values, values[:1]]))

    return call


def _huggett(points):
    assets = np.linspace(-0.02, 2, points)
    income, step = np.array([[0.1], [0.2]]) + 0.03 * assets, assets[1] - assets[0]
    switching = sparse.kron([[-0.02, 0.02], [0.03, -0.03]], sparse.identity(points), format="csc")

    def improve(values):
        between = (np.diff(values.reshape(2, -1)) / step).clip(1e-10) ** -0.5
        back, forward = np.hstack([income[:, :1], between]), np.hstack([between, income[:, -1:]])
        c = np.where(forward < income, forward, np.where(back > income, back, income))
        saving = (income - c).ravel() / step
        return -1 / c.ravel(), _line(np.maximum(-saving, 0), np.maximum(saving, 0)) + switching, 100.0

    def call():
        values = _iterate((-1 / income / 0.05).ravel(), 0.05, improve).reshape(2, -1)
        return lambda x: np.concatenate([np.interp(x[:, 0], assets, row) for row in values])

    return call


def _merton(points):
    """In log wealth, with no risk and no outward drift at the two ends."""
    y = np.linspace(np.log(0.05) - 5, np.log(20) + 2, points)
    wealth, step = np.exp(y), y[1] - y[0]

    def improve(values):
        between = np.diff(values) / step
        slope, bend = (between[1:] + between[:-1]) / 2, np.diff(between) / step
        risky = np.pad((1.5 * slope / (slope - bend).clip(1e-300)).clip(0, 10), 1)
        growth = 0.02 + 0.06 * risky - 0.02 * risky**2
        back, forward = (
            np.append(growth[0], (wealth[1:] * between) ** -0.5),
            np.append((wealth[:-1] * between) ** -0.5, growth[-1]),
        )
        share = np.where(forward < growth, forward, np.where(back > growth, back, growth))
        down, up = (np.maximum(side * (growth - share), 0) / step + 0.02 * risky**2 / step**2 for side in (-1, 1))
        return -1 / (share * wealth), _line(down, up), values

    def call():
        values = _iterate(-1 / (0.02 * wealth) / 0.05, 0.05, improve)
        return lambda x: np.interp(np.log(x[:, 0]), y, values)

    return call
