"""Only `cuda.bindings` is replaced. The rest of the namespace, which torch may import, stays real."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
