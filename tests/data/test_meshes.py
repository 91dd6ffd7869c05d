"""Meshes, as meshio writes them."""

from contextlib import chdir

import meshio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpcdl.data.dataset import open_dataset
from hpcdl.data.readers.mesh_edges import edges_of
from hpcdl.errors import HpcdlError
from tests.data.reading import as_proposed, rows, whole

POINTS = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [2, 0, 0], [0, 2, 0]]) + 0.125
TRIANGLES = [("triangle", np.array([[0, 1, 2], [0, 2, 3], [1, 4, 2], [3, 2, 5]], "i4"))]
FORMS = [(form, {"binary": binary}) for form in ("vtk", "vtu", "gmsh", "ply", "stl") for binary in (False, True)]


@pytest.mark.parametrize(("form", "keys"), [*FORMS, ("xdmf", {}), ("xdmf", {"data_format": "XML"})], ids=str)
def test_a_mesh_is_told_by_content_and_never_read_in_part(lab, form, keys):
    data = {} if form in ("stl", "gmsh") else {"p": np.arange(6) + 0.125}
    meshio.write(path := lab.folder / "a", meshio.Mesh(POINTS, TRIANGLES, data), form, **keys)

    def content():
        found = {name: whole(path, name).tolist() for name in ("edges", *(f"point_data/{each}" for each in data))}
        return found | {"corners": whole(path, "points")[whole(path, "cells/triangle")].tolist()}

    expected, written = content(), path.read_bytes()
    assert expected["corners"] == POINTS[TRIANGLES[0][1]].tolist() and len(expected["edges"]) == 2 * 9
    assert not data or expected["point_data/p"] == data["p"].tolist()
    for cut in [*range(60, len(written), 13), *range(len(written) - 12, len(written))]:
        path.write_bytes(written[:cut])
        try:
            assert content() == expected, cut
        except HpcdlError as error:
            assert str(error).startswith(f"{path}: ")
        except AttributeError:  # an array is absent, which a conversion names
            assert form == "vtk" or (form, keys["binary"]) == ("stl", True)


def test_cell_data_has_the_rows_of_its_cells(lab):
    cells = [("triangle", [[1, 4, 2]]), ("quad", [[0, 1, 2, 3]]), ("triangle", [[3, 2, 5]])]
    meshio.write(path := lab.folder / "a", meshio.Mesh(POINTS, cells, cell_data={"c": [[1], [2], [3]]}), "vtu")
    assert rows(path, "cells/triangle") == [[1, 4, 2], [3, 2, 5]]
    assert (rows(path, "cell_data/c"), rows(path, "cell_data/c/triangle")) == ([1, 2, 3], [1, 3])
    edges = {(0, 1), (1, 2), (2, 3), (0, 3), (1, 4), (2, 4), (2, 5), (3, 5)}
    assert rows(path, "edges") == sorted(list(pair) for edge in edges for pair in (edge, edge[::-1]))


def test_the_edges_of_solids_are_their_sides():
    cube = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]])
    edges = edges_of({"hexahedron": np.arange(8)[None]}, 8)
    assert np.abs(cube[edges[:, 0]] - cube[edges[:, 1]]).sum(axis=1).tolist() == [1] * 24
    for kind, degrees in {
        "tetra": [3] * 4,
        "wedge": [3] * 6,
        "pyramid": [3] * 4 + [4],
        "tetra10": [3] * 4 + [2] * 6,
    }.items():
        assert np.bincount(edges_of({kind: np.arange(len(degrees))[None]}, 99)[:, 0]).tolist() == degrees
    assert edges_of({"line3": np.array([[0, 1, 2]])}, 3).tolist() == [[0, 2], [1, 2], [2, 0], [2, 1]]


def test_what_meshio_would_read_wrongly_is_refused(lab):
    meshio.write(path := lab.folder / "a", meshio.Mesh(POINTS, TRIANGLES), "vtu", binary=False)
    text = path.read_text()
    piece = text[text.index("<Piece") : text.index("</UnstructuredGrid>")]
    for changed, message in [
        (text.replace(piece, 2 * piece), "several pieces"),
        (text.replace("5\n5\n5\n5\n", "5\n5\n5\n6\n"), "cannot handle"),
        (text.replace("3\n2\n5\n", "3\n2\n6\n"), "triangle 3 has a point beyond its 6 points"),
    ]:
        path.write_text(changed)
        with pytest.raises(HpcdlError, match=f"a: .*{message}"):
            lab.values("a", "points")


def test_a_series_in_xdmf_has_its_times_and_watches_its_data(lab):
    with chdir(lab.folder), meshio.xdmf.TimeSeriesWriter("a.xdmf") as file:
        file.write_points_cells(POINTS, TRIANGLES)
        for step in range(3):
            file.write_data(step / 2, {"u": POINTS * step})
    ds = open_dataset(
        lab.convert("a.xdmf", {"u": {"source": "point_data/u"}, "x": {"source": "points", "per": "file"}})
    )
    assert_array_equal(ds[:]["u"], [POINTS * step for step in range(3)])
    assert_array_equal(ds[2]["x"], POINTS)
    assert (ds.times(range(3)).tolist(), lab.results["linked_files"]) == ([0, 0.5, 1], [str(lab.folder / "a.h5")])
    ds = as_proposed(lab, lab.folder / "a.xdmf")
    assert (len(ds), ds.ragged) == (3, {"points": None, "edges": "points", "triangle": "points", "u": None})
    (lab.folder / "a.h5").unlink()
    with pytest.raises(HpcdlError, match=r"a\.xdmf: its data is in a\.h5, which is absent"):
        lab.values("a.xdmf", "points")
