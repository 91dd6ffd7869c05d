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


GMSH = {
    "2.2": "$Nodes\n4\n2 2 0 0\n1 1 0 0\n4 4 1 0\n3 3 1 0\n$EndNodes\n"
    "$Elements\n3\n8 2 2 0 1 1 2 3\n7 2 2 0 1 2 3 4\n9 1 2 0 1 1 2\n$EndElements\n",
    "4.1": "$Nodes\n2 4 1 4\n1 1 0 1\n2\n2 0 0\n2 1 0 3\n1\n4\n3\n1 0 0\n4 1 0\n3 1 0\n$EndNodes\n"
    "$Elements\n2 3 7 9\n1 1 1 1\n9 1 2\n2 1 2 2\n8 1 2 3\n7 2 3 4\n$EndElements\n",
}


@pytest.mark.parametrize("version", GMSH)
def test_gmsh_values_go_by_their_tags(lab, version):
    def view(kind, name, tags):
        lines = "".join(f"{tag} {10 * tag}\n" for tag in tags)
        return f'${kind}Data\n1\n"{name}"\n1\n0.0\n3\n0\n1\n{len(tags)}\n{lines}$End{kind}Data\n'

    text = f"$MeshFormat\n{version} 0 8\n$EndMeshFormat\n{GMSH[version]}" + view("Node", "p", [3, 1, 2, 4])
    (path := lab.folder / "a").write_text(text + view("Element", "c", [7, 8, 9]) + 2 * view("Node", "q", [1, 2, 3, 4]))
    assert rows(path, "point_data/p") == (10 * whole(path, "points")[:, 0]).tolist() == [20, 10, 40, 30]
    assert (rows(path, "cell_data/c/line"), rows(path, "cell_data/c/triangle")) == ([90], [80, 70])
    with pytest.raises(HpcdlError, match="a: 'point_data/q': it has 2 steps"):
        lab.values("a", "point_data/q")
    assert {"p", "c"} <= set(as_proposed(lab, path).ragged)
    path.write_text(text + view("Element", "c", [1, 2, 3]))
    with pytest.raises(HpcdlError, match="a: it is damaged: the tags of 'c' are not those of its Elements"):
        lab.values("a", "points")


@pytest.mark.parametrize("binary", [False, True])
def test_gmsh_nodes_may_be_sorted_by_entity(lab, binary):
    entities = {"gmsh:dim_tags": np.array([[2, 1], [1, 1], [2, 1], [1, 1], [2, 1], [2, 1]])}
    cells = {name: [np.ones(1, int), np.ones(4, int)] for name in ("gmsh:physical", "gmsh:geometrical")}
    mesh = meshio.Mesh(POINTS, [("line", [[1, 3]]), *TRIANGLES], {"p": POINTS, **entities}, cells)
    mesh.cell_data["c"] = [np.zeros(1), np.arange(1.0, 5)]
    with np.printoptions(legacy="1.25"):  # meshio writes the repr of each value
        meshio.write(path := lab.folder / "a", mesh, "gmsh", binary=binary)
    assert rows(path, "point_data/p") == rows(path, "points") != POINTS.tolist()
    assert rows(path, "cell_data/c") == [0, 1, 2, 3, 4]


def test_a_series_whose_cells_change_is_refused(lab):
    with meshio.xdmf.TimeSeriesWriter(path := lab.folder / "a", "XML") as file:
        file.write_points_cells(POINTS, TRIANGLES)
        file.write_data(0, point_data={"p": np.arange(6.0)})
    own = '<Topology TopologyType="Triangle"><DataItem Dimensions="1 3" Format="XML">0 1 2</DataItem></Topology>'
    path.write_text(path.read_text().replace("<Time ", own + "<Time "))
    with pytest.raises(HpcdlError, match="a: its steps have meshes of their own"):
        lab.values("a", "points")
