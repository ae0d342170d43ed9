import json


def codes(report):
    return [finding.code for finding in report.findings]


def outcomes(report):
    return [record.outcome for record in report.records()]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file
