"""Arrays that cannot simply be read: lazy ones, traced ones, and those that need a gradient.

A module here is imported when a reader first raises `Foreign` with its name. It offers

    call(function, args, kwargs) -> the results

where `function` is the public function that was called. `function._describe(*args, **kwargs)` gives its `Call`, which
`runtime.call.run` runs once its operands are plain arrays.
"""
