"""An `accepts` call as one operation in the caller's autodiff or graph.

The caller's backend attaches an `Operation`, and the callee's backend transforms the function, so three frameworks
need three adapters and not six. A derivative or a batch of an operation is the same function under one more transform,
and is attached in the same way. That is why they nest.

    _crossing    the call as a function of flat lists, and the way into the callee's framework
    _operation   what the caller's backend sees; chooses between a kept pullback and another run
    _transforms  batches and derivatives as data, and what each does to a function
    _custom_vjp  the derivative that vjp= gives
    _runs        what a first run leaves for its derivatives
    _reruns      running again without side effects, and checking that it was the same run
    _shapes      the shapes of results, for a graph
"""
