"""A small PaiNN (Schütt, Unke and Gastegger 2021): the energy of each structure, and the forces as its gradient."""

import torch
from torch import nn

WAVES = 12


class Interaction(nn.Module):
    """Each atom has scalar and vector features. It gathers those of its neighbours, then mixes its own."""

    def __init__(self, width):
        super().__init__()
        self.filters = nn.Linear(WAVES, 3 * width, bias=False)
        self.message = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, 2 * width, bias=False)
        self.update = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, 3 * width))

    def forward(self, scalars, vectors, pairs, waves, directions):
        atom, neighbour = pairs
        plain, along, carried = (self.filters(waves) * self.message(scalars).index_select(0, neighbour)).chunk(3, -1)
        arriving = directions[:, :, None] * along[:, None]
        if vectors is None:
            vectors = arriving.new_zeros(len(scalars), *arriving.shape[1:])
        else:
            arriving = arriving + vectors.index_select(0, neighbour) * carried[:, None]
        scalars, vectors = scalars.index_add(0, atom, plain), vectors.index_add(0, atom, arriving)
        u, v = self.mix(vectors).chunk(2, -1)
        lengths = (v.square().sum(1) + 1e-4).sqrt()
        shift, of_product, of_vectors = self.update(torch.cat([scalars, lengths], -1)).chunk(3, -1)
        return scalars + shift + of_product * (u * v).sum(1), vectors + of_vectors[:, None] * u


class Potential(nn.Module):
    """`atom_energies` has one energy for each atomic number. The network learns what the neighbours add to it."""

    def __init__(self, atom_energies, cutoff, width=32, layers=2):
        super().__init__()
        self.cutoff = cutoff
        self.embedding = nn.Embedding(len(atom_energies), width)
        self.interactions = nn.ModuleList(Interaction(width) for _ in range(layers))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        self.double()  # float32 has steps of 0.0005 eV at 4,000 eV
        self.register_buffer("atom_energies", torch.tensor(atom_energies, dtype=torch.float64))

    def forward(self, numbers, positions, pairs, offsets, structure):
        """The atoms of a batch lie end to end, and `structure` says whose each is."""
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            apart = positions[pairs[1]] + offsets - positions[pairs[0]]
            distances = apart.norm(dim=1, keepdim=True)
            angles = torch.pi * distances / self.cutoff
            fading = (angles.cos() + 1) / 2
            waves = torch.sin(angles * torch.arange(1, WAVES + 1, device=angles.device)) / distances * fading
            scalars, vectors = self.embedding(numbers), None
            for interaction in self.interactions:
                scalars, vectors = interaction(scalars, vectors, pairs, waves, apart / distances)
            of_atoms = self.readout(scalars)[:, 0] + self.atom_energies[numbers]
            (gradient,) = torch.autograd.grad(of_atoms.sum(), positions, create_graph=self.training)
        energy = of_atoms.new_zeros(int(structure[-1]) + 1).index_add(0, structure, of_atoms)
        return {"energy": energy, "forces": -gradient}
