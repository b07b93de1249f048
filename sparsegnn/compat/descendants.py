"""Walking a module's tree at a fraction of the cost of `Module.modules`, which also builds each name."""

import torch


def descendants(module: torch.nn.Module) -> list[torch.nn.Module]:
    """`module` and all modules inside it, each once."""
    found, seen = [module], {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found
