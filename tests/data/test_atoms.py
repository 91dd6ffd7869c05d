"""Trajectories of atoms, against what ASE wrote or reads."""

import re
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.reading import as_proposed, rows, whole

XYZ = """\
1
Properties=species:S:1:pos:R:3 energy=-13 kind=alone
H 0.000 0.000 0.000
2
Lattice="4 0 0 1 5 0 0 0 6" Properties=species:S:1:pos:R:3:forces:R:3 energy=-4000.0625 charge=1
O 0.000 0.000 0.000 0.500 0.000 0.000
H 0.000 0.000 1.250 -0.500 0.000 0.125
"""


def dump(timesteps, columns="id type x y z vx vy vz fx fy fz c_pe", start=""):
    frame = "ITEM: TIMESTEP\n{0}\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp ff\n0 4\n0 5\n0 6\nITEM: ATOMS {1}\n"
    atoms = "2 2 {0} 1 1 3 0 0 7 0 0 -2.5\n1 1 0 0 0 0 0 0 -7 0 0 -1.5\n"
    return start + "".join((frame + atoms).format(timestep, columns) for timestep in timesteps)


@pytest.mark.parametrize("form", ["extxyz", "traj"])
def test_frames_of_many_sizes_are_read_in_any_range(lab, form, monkeypatch):
    monkeypatch.setattr("hpcdl.data.readers.atoms._ATOMS_PER_STRETCH", 99)
    random, frames = np.random.default_rng(0), []
    for size in random.integers(1, 25, 60):
        frames.append(atoms := Atoms(random.integers(1, 9, size), random.random((size, 3)).round(6), cell=[3, 4, 5]))
        atoms.calc = SinglePointCalculator(atoms, energy=-4000 - random.random(), forces=-atoms.positions)
    ase.io.write(path := lab.folder / "a", frames, form)
    assert rows(path, "numbers") == [each.numbers.tolist() for each in frames]
    assert rows(path, "forces") == [(-each.positions).tolist() for each in frames]
    assert lab.values("a", "energy[7:55:3]").tolist() == [each.get_potential_energy() for each in frames[7:55:3]]
    assert_array_equal(lab.values("a", "cell[:, 1]", units="nm"), [[0, 0.4, 0]] * 60)
    content = path.read_bytes()
    for share in (0.01, 0.3, 0.9, 0.9999):
        path.write_bytes(content[: int(share * len(content))])
        with pytest.raises(HpcdlError, match=r"a: .*truncated"):
            lab.values("a", "energy")


@pytest.mark.parametrize(
    "change",
    [
        str,
        str.rstrip,
        lambda text: "\ufeff\n" + text.replace("\n", " \r\n"),
        lambda text: text.replace("\n2\n", "\n\n2\n"),
    ],
)
def test_what_some_frames_lack_is_missing(lab, change):
    (path := lab.folder / "a").write_text(change(XYZ))
    assert rows(path, "energy") == [-13, -4000.0625]
    assert rows(path, "forces") == [[[None] * 3], [[0.5, 0, 0], [-0.5, 0, 0.125]]]
    assert (rows(path, "charge"), rows(path, "kind")) == ([None, 1], ["alone", ""])
    assert (rows(path, "cell")[1][1], rows(path, "pbc")) == ([1, 5, 0], [[False] * 3, [True] * 3])


def test_inspect_allows_for_what_frames_lack(lab):
    (path := lab.folder / "a").write_text(XYZ * 2)
    assert set(as_proposed(lab, path).ragged) == {"numbers", "positions", "forces"}


def test_xyz_that_is_cut_anywhere_inside_a_frame_is_refused(lab):
    for cut in range(XYZ.index("\n2\n") + 2, len(XYZ) - 1):
        (lab.folder / "a").write_text(XYZ[:cut])
        with pytest.raises(HpcdlError, match=r"a: .*truncated"):
            whole(lab.folder / "a", "energy")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n2\n", "\n1\n", "line 7 should have the number of atoms of a frame, and has 'H 0.000"),
        ("1.250", "1.2*0", "frame 1, from line 4, is damaged: could not convert string to float: '1.2*0'"),
        ("1.250", "1.2 50", "line 7 has 8 values, and its other atoms have 7"),
        (":forces:R:3", "", "line 6 has 7 values, and 'Properties' names 4"),
        ("\nO ", "\nOw ", "frame 1, from line 4, is damaged: 'Ow' is no chemical element"),
        ("-4000.0625", "******", "in frame 1 it has another shape or type than before: ******"),
    ],
)
def test_damage_in_xyz_is_named(lab, old, new, message):
    (lab.folder / "a").write_text(XYZ.replace(old, new))
    with pytest.raises(HpcdlError, match=re.escape(message)):
        lab.values("a", "energy")


def test_plain_xyz_is_a_table_if_the_step_says_so(lab):
    (lab.folder / "a").write_text("3\nwater\nO 0.0 0.0 0.5\nH 0.0 1.0 0.0\nH 1.0 0.0 0.0\n")
    assert rows(lab.folder / "a", "numbers") == [[8, 1, 1]]
    for keys in ({"table": {"header": 0}}, {}):  # a numbered column says so too
        lab.convert("a", {"z": {"source": "3"}}, **keys)
        assert lab.read()["z"].tolist() == [0.5, 0, 0]


def test_a_lammps_dump_has_its_own_numbers_and_no_invented_ones(lab, capsys):
    (path := lab.folder / "a").write_text(dump([0, 10], start="ITEM: UNITS\nreal\n"))
    assert rows(path, "positions") == [[[0, 0, 0], [timestep, 1, 1]] for timestep in (0, 10)]
    assert [rows(path, name)[1] for name in ("type", "c_pe", "pbc")] == [[1, 2], [-1.5, -2.5], [True, True, False]]
    assert_allclose(whole(path, "velocities").values[1], [3, 0, 0])
    assert_allclose(lab.values("a", "forces", pad=2, units="kJ/mol/angstrom")[0, 1, 0], 7 * 4.184, rtol=1e-3)
    inspect(path)
    assert not re.search("energy|numbers|momenta", capsys.readouterr().out)
    assert as_proposed(lab, path).times([0, 1]).tolist() == [0, 10]
    content = dump([0, 10])
    for cut in range(len(content) // 2 + 6, len(content) - 1):
        path.write_text(content[:cut])
        with pytest.raises(HpcdlError, match=r"a: .*truncated"):
            whole(path, "positions")


def test_lammps_dumps_are_joined_by_their_timesteps(lab):
    (lab.folder / "a.dump").write_text(dump([30, 40]))
    (lab.folder / "b.dump").write_text(dump([0, 10, 20, 30]))
    fields = {"x": {"source": "positions", "pad": 2}}
    ds = open_dataset(lab.convert("*.dump", fields, join=True, overlap="first"))
    assert ds[:]["x"][:, 1, 0].tolist() == ds.times(range(5)).tolist() == [0, 10, 20, 30, 40]


@pytest.mark.parametrize(("name", "form"), [("OUTCAR_example_1", "vasp-out"), ("vasprun_pstress.xml", "vasp-xml")])
def test_vasps_output_is_read_if_it_is_whole(lab, name, form):
    path = Path(ase.__file__).parent / "test/testdata/vasp" / name
    frames = ase.io.read(path, ":", form)
    assert lab.values(path, "energy").tolist() == [each.get_potential_energy() for each in frames]
    assert rows(path, "forces") == [each.get_forces(apply_constraint=False).tolist() for each in frames]
    (lab.folder / "a").write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(HpcdlError, match="a: it is truncated, or VASP did not finish"):
        lab.values("a", "energy")


@pytest.mark.parametrize(
    ("name", "form", "step", "energy"),
    [
        ("OUTCAR_example_1", "vasp-out", r"(?<=-\n)\s*POTLOK(?s:.*)FREE ENERGIE(.*\n){5}", r"(?<=sigma->0\) =) +\S+"),
        ("vasprun_pstress.xml", "vasp-xml", r"(?s)<calculation>.*</calculation>", r'(?<="e_0_energy">) +\S+'),
    ],
)
def test_a_long_run_of_vasp_is_not_parsed_from_its_start_for_each_stretch(lab, monkeypatch, name, form, step, energy):
    text = (Path(ase.__file__).parent / "test/testdata/vasp" / name).read_text()
    start, stop = re.search(step, text).span()
    steps = (re.sub(energy, f"  -{number}.5", text[start:stop]) for number in range(7))
    (path := lab.folder / "a").write_text(text[:start] + "".join(steps) + text[stop:])
    expected, parsed, iread = [each.get_potential_energy() for each in ase.io.read(path, ":", form)], [], ase.io.iread

    def counting(file, *arguments, **options):
        parsed.append(len(file.read()))
        file.seek(0)
        return iread(file, *arguments, **options)

    monkeypatch.setattr(ase.io, "iread", counting)
    monkeypatch.setattr("hpcdl.data.readers.atoms._ATOMS_PER_STRETCH", 1)
    monkeypatch.setattr("hpcdl.data.readers.atoms._VASP_STEPS_PER_READ", 2)
    assert lab.values(path, "energy").tolist() == expected and len(set(expected)) == 7
    assert max(parsed) < len(text) + 2 * (stop - start)


def test_the_words_of_a_title_are_no_variables(lab):
    frames = (f"1\nAtoms. Timestep: {step} E = -{step}.5 done=T\nH 0.0 0.0 0.0\n" for step in range(3))
    (path := lab.folder / "a").write_text("".join(frames))
    assert set(as_proposed(lab, path).shapes) == {"numbers", "positions", "cell", "pbc", "E", "done"}


def test_the_columns_that_the_comment_of_one_frame_names_are_a_table(lab):
    (lab.folder / "a").write_text("2\nelement x y z\nO 0.0 0.0 0.5\nH 0.0 1.0 1.5\n")
    assert lab.values("a", "z").tolist() == [0.5, 1.5]
    assert rows(lab.folder / "a", "numbers") == [[8, 1]]


def test_scaled_positions_of_lammps_start_at_the_corner_of_the_box(lab):
    box = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS xy xz yz pp pp pp\n-3 2 -1\n-2 2 0\n1 5 0\n"
    for columns, values in (("xs ys zs", "0.5 0.25 0"), ("xsu ysu zsu", "0.5 0.25 0"), ("xu yu zu", "-0.25 -1 1")):
        (path := lab.folder / "a").write_text(f"{box}ITEM: ATOMS id type {columns}\n1 1 {values}\n")
        assert_allclose(rows(path, "positions"), [[[-0.25, -1, 1]]])
    path.write_text(f"{box}ITEM: ATOMS id type xs ys zs c_q[1] c_q[2] c_q[3] c_q[4]\n1 1 0.5 0.5 0.5 1 0 0 0\n")
    with pytest.raises(HpcdlError, match="a: ASE loses scaled positions"):
        lab.values("a", "type", ragged=True)
