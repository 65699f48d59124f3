"""Jobs in, events out: scheduler, pages, radix cache, models, kernels and sampling."""
