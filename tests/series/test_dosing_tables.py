"""What is read from dosing records as pharmacologists keep them. Nothing here is trained."""

import numpy as np
import pytest

from odeflow.problem.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.series.reading import read_history
from tests.series.tables import assert_same_records, doses, left_out, observations, read, typed

CLEAN = "ID,TIME,AMT,DV / 1,0,100,. / 1,1,0,2.3 / 1,4,0,2.5"


@pytest.fixture
def dosing(tmp_path):
    return lambda text, **options: read(typed(tmp_path, text), **{"dose": "AMT"} | options)


@pytest.mark.parametrize("case", [str.upper, str.lower])
@pytest.mark.parametrize(
    ("text", "reasons"),
    [
        (
            "ID,TIME,AMT,DV,EVID,MDV / 1,0,100,0,1,1 / 1,1,0,2.3,0,0 / 1,4,0,2.5,0,0"
            " / 1,6,0,0,0,1 / 1,7,0,9,2,1",
            ["row 6: EVID says that it is no measurement", "row 5: MDV is not 0"],
        ),
        ("ID,TIME,AMT,DV,EVID / 1,0,100,7.7,4 / 1,1,.,2.3,0 / 1,4,.,2.5,0", []),
        (
            "ID,TIME,AMT,DV,MDV / 1,0,100,.,1 / 1,1,0,2.3,0 / 1,2,0,lost,1 / 1,4,0,2.5,0",
            ["row 4: MDV is not 0"],
        ),
        (
            "C,ID,TIME,AMT,DV / .,1,0,100,. / C,1,soon,0,9.9 / ,1,1,0,2.3 / .,1,4,0,2.5",
            ["row 3: a comment, marked C"],
        ),
        ("ID,TIME,AMT,DV / 1,0,100,. / C1,2,50,9.9 / 1,1,0,2.3 / 1,4,0,2.5", ["row 3: a comment, marked C"]),
        ("#ID,TIME,AMT,DV / 1,0,100,. / #1,2,50,9.9 / 1,1,0,2.3 / 1,4,0,2.5", ["row 3: a comment"]),
        ("ID,TIME,AMT,DV / 1,0,100,0 / 1,1,0,2.3 / 1,4,0,2.5 / 1,9,0,.", ["row 5: no value"]),
        (
            "ID,TIME,AMT,DV,RATE,SS,CMT,II,ADDL / 1,0,100,.,0,0,1,0,0 / 1,1,0,2.3,.,.,2,.,."
            " / 1,4,0,2.5,0,0,2,0,0",
            [],
        ),
    ],
)
def test_nonmem_s_columns_give_the_clean_table(dosing, case, text, reasons):
    reading = dosing(case(text))
    assert_same_records(reading, dosing(CLEAN))
    assert left_out(reading) == reasons


def test_an_amount_repeated_on_the_samples_is_one_dose(dosing):
    reading = dosing("ID,TIME,AMT,DV,EVID / 1,0,100,.,1 / 1,1,100,2.3,0 / 1,4,100,2.5,0")
    assert_same_records(reading, dosing(CLEAN))


def test_amt_is_the_dose_unasked_and_another_column_is_pointed_out(dosing):
    assert_same_records(dosing(CLEAN, dose=None), dosing(CLEAN))
    with pytest.warns(OdeflowWarning, match="row 2: its dose, since --dose names no column"):
        dosing("ID,TIME,MG,DV,EVID / 1,0,100,.,1 / 1,1,0,2.3,0 / 1,4,0,2.5,0", dose=None)


def test_other_tables_may_use_the_reserved_names(dosing):
    text = "C,ID,TIME,AMT,y,rate / A,1,0,100,.,. / B,1,1,0,2.3,61 / C,1,4,0,2.5,64"
    assert_same_records(dosing(text, values="y"), dosing(CLEAN))


def test_addl_and_ii_repeat_a_dose(dosing):
    reading = dosing("ID,TIME,AMT,DV,II,ADDL / 1,0,100,.,0.1,3 / 1,0.3,0,2,.,. / 1,1,50,.,12,0 / 1,4,0,1,0,0")
    np.testing.assert_allclose(doses(reading), [(0, 100), (0.1, 100), (0.2, 100), (0.3, 100), (1, 50)])
    assert observations(reading, "before") == [(True,), (False,)]  # though 3 × 0.1 is not 0.3


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("ID,DATE,TIME,AMT,DV,II,ADDL / 1,1970-01-01,0:00,9,1,12,2 / 1,1970-01-03,0:00,0,2,.,.", {}),
        ("ID,TIME,AMT,DV,II,ADDL / 1,1970-01-01,9,1,12,2 / 1,1970-01-03,0,2,.,.", {"time_unit": "h"}),
        ("ID,TIME,AMT,DV,II (h),ADDL / 1,1970-01-01,9,1,12,2 / 1,1970-01-03,0,2,.,.", {}),
        ("ID,TIME (days),AMT,DV,II,ADDL / 1,0,9,1,12:00,2 / 1,2,0,2,.,.", {}),
    ],
)
def test_ii_is_converted_to_days(dosing, text, form):
    assert doses(dosing(text, form=form)) == [(0, 9), (0.5, 9), (1, 9)]


@pytest.mark.parametrize(
    ("header", "dose", "later", "message"),
    [
        ("rate", "-2", "0", "row 2, column 'rate': '-2' leaves the infusion's length to a model"),
        ("RATE,DUR", "4,2", "0,0", "row 2, column 'RATE'.* not the amount over the duration"),
        ("DUR", "-1", "0", "column 'DUR'.* must be above 0"),
        ("SS", "1", "0", "column 'SS'.* no column II"),
        ("SS,II", "3,12", "0,0", "column 'SS'.* not 0, 1 or 2"),
        ("RATE,SS,II", "4,1,12", "0,0,0", "column 'SS'.* before it has ended"),
        ("ROUTE", "oral", "iv,\n1,8,5,.,", "row 6, column 'ROUTE'.* none of the model's routes"),
        ("EVID", "1", "4", "row 5, column 'EVID'.* resets the subject.*--id ID,OCC"),
        ("EVID", "1", "101", "not an EVID from 0 to 4"),
        ("EVID", "1", "0", "row 5, column 'AMT'.* EVID says is no dose"),
        ("ADDL", "2", "0", "no column II"),
        ("ADDL,II", "2,0", "0,0", "column 'II'.* must be above 0"),
        ("ADDL,II", "1e9,1", "0,0", "column 'ADDL'.* from 0 to 10,000"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dosing, header, dose, later, message):
    with pytest.raises(TableError, match=message):
        dosing(f"ID,TIME,AMT,DV,{header} / 1,0,100,.,{dose} / 1,1,0,2.3 / 1,4,0,2.5 / 1,6,50,.,{later}")


def details(reading, *fields):
    return reading.records.doses[["time", *fields]].to_numpy(float).tolist()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("RATE", "50"),
        ("DUR", "2"),
        ("TINF", "2:00"),
        ("RATE,DUR", "-2,2"),
        ("RATE (mg/min)", "0.8333333"),
        ("DUR (min)", "120"),
    ],
)
def test_an_infusion_s_length_comes_from_its_rate_or_its_duration(dosing, header, cells):
    reading = dosing(
        f"ID,TIME (h),AMT,DV,II,ADDL,{header} / 1,0,100,.,6,1,{cells} / 1,1,0,2 / 1,4,0,3 / 1,9,5,."
    )
    np.testing.assert_allclose(details(reading, "duration"), [[0, 2], [6, 2], [9, 0]], rtol=1e-6)


def test_a_steady_state_belongs_to_its_own_dose_and_not_to_those_added(dosing):
    reading = dosing("ID,TIME,AMT,DV,SS,II,ADDL / 1,0,100,.,1,12,1 / 1,1,0,2 / 1,4,0,3 / 1,6,50,.,2,24,0")
    assert details(reading, "interval", "reset") == [[0, 12, 1], [6, 24, 0], [12, 0, 0]]


def test_a_constant_infusion_at_steady_state_needs_an_amount(dosing):
    with pytest.raises(TableError, match=r"row 5, column 'RATE'.* RATE times II"):
        dosing("ID,TIME,AMT,DV,RATE,SS / 1,0,100,.,0,0 / 1,1,0,2 / 1,4,0,3 / 1,6,0,.,5,1")


def test_a_rate_on_doses_and_on_samples_alike_is_not_taken_for_an_infusion(dosing):
    with pytest.raises(TableError, match=r"row 3, column 'rate'.* rename it"):
        dosing("ID,TIME,AMT,y,rate / 1,0,100,.,60 / 1,1,0,2.3,61 / 1,4,0,2.5,64", values="y")


def test_kinds_of_dose_come_from_routes_or_from_columns(dosing, tmp_path):
    routed = dosing("ID,TIME,AMT,DV,Route / 1,0,100,.,Oral / 1,1,0,2 / 1,4,0,3 / 1,6,50,.,IV / 1,7,9,.,oral")
    apart = dosing(
        "ID,TIME,iv,po,DV / 1,0,.,100,. / 1,1,,,2 / 1,4,,,3 / 1,6,50,, / 1,7,0,9,", dose=["iv", "po"]
    )
    assert (
        details(routed, "kind", "amount")
        == details(apart, "kind", "amount")
        == [[0, 1, 100], [6, 0, 50], [7, 1, 9]]
    )
    assert details(read_history(typed(tmp_path, "ID,TIME,po,DV / A,0,5,."), apart.columns), "kind") == [
        [0, 1]
    ]
    with pytest.raises(TableError, match="does not say where its doses go"):
        read_history(typed(tmp_path, "ID,TIME,AMT,DV / A,0,5,."), routed.columns)


def test_ii_beside_dates_needs_a_unit(dosing):
    with pytest.raises(TableError, match=r"column 'II'.*--time-unit h or --time-unit days"):
        dosing("ID,TIME,AMT,DV,II,ADDL / 1,1970-01-01,9,1,12,2 / 1,1970-01-03,0,2,.,.")


@pytest.mark.parametrize("item", ["CMT", "DVID"])
def test_samples_of_two_kinds_are_two_variables(dosing, item):
    text = f"ID,TIME,AMT,DV,{item} / 1,0,100,.,1 / 1,1,0,2.3,2 / 1,4,0,2.5,2 / 1,4,0,80,3"
    with pytest.raises(TableError, match=f"row 5, column '{item}'.*--names {item}"):
        dosing(text)
    assert dosing(text, names=item).columns.variables == ["2", "3"]


def test_a_history_may_not_dose_another_compartment(dosing, tmp_path):
    history = typed(tmp_path, "ID,TIME,AMT,DV,CMT / A,0,100,.,2", "history.csv")
    with pytest.raises(TableError, match="none of the model's routes, '1'"):
        read_history(history, dosing(CLEAN).columns)
    second = dosing("ID,TIME,AMT,DV,CMT / 1,0,100,.,2 / 1,1,0,2.3,2 / 1,4,0,2.5,2").columns
    assert doses(read_history(history, second)) == [(0, 100)]


def test_a_reset_starts_an_occasion(dosing):
    rows = [f"1,{row},{k}" for k in (1, 2) for row in ("0,100,.,4", "1,0,2.3,0", "4,0,2.5,0")]
    assert dosing(" / ".join(["ID,TIME,AMT,DV,EVID,OCC", *rows]), id=["ID", "OCC"]).records.ids == [
        "1/1",
        "1/2",
    ]


def test_the_order_of_rows_says_which_samples_precede_a_dose(dosing):
    reading = dosing("ID,TIME,AMT,DV / 1,0,100,0.1 / 1,6,50,. / 1,6,0,7 / 1,12,0,1.1 / 1,12,100,. / 1,12,0,9")
    expected = [(0, 0.1, True), (6, 7, False), (12, 1.1, True), (12, 9, False)]
    assert observations(reading, "time", "value", "before") == expected


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ("1,0,10,6 / 1,1,10,0 / 1,2,0,0", [6, 0, 0]),
        ("1,0,10,0 / 1,1,10,. / 1,2,0,3", [0, 3]),
        ("1,0,10,0 / 1,1,10,0.0 / 1,2,0,0 / 1,3,0,3", [0, 3]),
    ],
)
def test_a_zero_is_a_measurement_unless_every_dose_has_one(dosing, rows, values):
    assert observations(dosing(f"ID,TIME,AMT,DV / {rows}"), "value") == [(value,) for value in values]


def test_a_short_history_s_zeros_mean_what_the_training_table_s_did(dosing, tmp_path):
    history = typed(tmp_path, "ID,TIME,AMT,DV / A,7,10,0", "history.csv")
    measured = dosing("ID,TIME,AMT,DV / 1,0,10,6 / 1,1,10,0 / 1,2,0,0").columns
    assert observations(read_history(history, measured)) == [(7, 0)]
    history = typed(tmp_path, "ID,TIME,AMT,DV / A,7,10,0 / A,8,10,.", "history.csv")
    placeholders = dosing(CLEAN.replace("100,.", "100,0")).columns
    assert observations(read_history(history, placeholders)) == []


@pytest.mark.parametrize(
    ("header", "cells", "form", "expected"),
    [
        ("", "<0.5", {}, (0.5, -1)),
        ("", "≤ 0.5", {}, (0.5, -1)),
        ("", "BLQ (<0.5)", {}, (0.5, -1)),
        ("", "BLQ", {}, (2.3, -1)),
        ("", "<LLOQ", {"lloq": "0.5"}, (0.5, -1)),
        (",LLOQ", "bql,0.5", {}, (0.5, -1)),
        (",assay", "BLQ,0.5", {"lloq": "assay"}, (0.5, -1)),
        (",CENS", "0.5,1", {}, (0.5, -1)),
        (",BLQ,LLOQ", "0.25,1,0.5", {}, (0.5, -1)),
        (",BLQ", "0,1", {}, (2.3, -1)),
        (",BLQ", ".,yes", {}, (2.3, -1)),
        (",BLQ", "0.7,0", {}, (0.7, 0)),
        ("", ">100", {}, (100, 1)),
        ("", "ALQ", {}, (2.5, 1)),
        (",CENS", "100,-1", {}, (100, 1)),
    ],
)
def test_censored_values_get_a_side_and_a_limit(dosing, header, cells, form, expected):
    reading = dosing(f"{CLEAN.replace('DV', 'DV' + header)} / 1,12,0,{cells}", form=form)
    assert observations(reading, "value", "censored") == [(2.3, 0), (2.5, 0), expected]


def test_blq_takes_the_limit_that_its_column_or_the_training_table_wrote(dosing, tmp_path):
    training = dosing(f"{CLEAN} / 1,12,0,<0.5 / 1,24,0,BLQ")
    history = read_history(typed(tmp_path, "ID,TIME,AMT,DV / A,24,0,BLQ", "history.csv"), training.columns)
    assert observations(training)[-1] == observations(history)[-1] == (24, 0.5)


def test_blq_may_be_declared_missing_and_needs_some_limit(dosing):
    assert_same_records(dosing(f"{CLEAN} / 1,12,0,BLQ", form={"na": ["BLQ"]}), dosing(CLEAN))
    with pytest.raises(TableError, match=r"row 3, column 'DV': 'BLQ' has no limit"):
        dosing("ID,TIME,AMT,DV / 1,0,100,. / 1,1,0,BLQ / 1,2,0,BLQ")
    with pytest.raises(InputError, match="cannot suit every variable"):
        dosing("ID,TIME,AMT,DV,y / 1,0,100,1,1 / 1,1,0,BLQ,2", values=["DV", "y"], form={"lloq": 0.5})
