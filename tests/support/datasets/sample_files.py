"""Builders of small files in every readable format."""

import csv
import gzip
import html
import io
import json
import tarfile
import zipfile

import docx
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

MENU = ["Home", "Our products", "Contact us", "Log in"]


def collect_bytes(write):
    """Return the bytes that `write(stream)` writes."""
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def build_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def build_csv(records, delimiter=",", encoding="utf-8"):
    writer = csv.DictWriter(buffer := io.StringIO(), list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue().encode(encoding)


def build_parquet(columns, **options):
    """Return a Parquet file of `columns`, a table or a dictionary. `options` go to `write_table`."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    return collect_bytes(lambda stream: pq.write_table(table, stream, **options))


def build_arrow(table, create_writer=pa.ipc.new_stream, batch_rows=1000, compression=None):
    buffer = io.BytesIO()
    with create_writer(buffer, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, batch_rows)
    return buffer.getvalue()


def build_xlsx(**sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return collect_bytes(workbook.save)


def build_html(text, head=""):
    links = "".join(f'<li><a href="/{index}">{name}</a></li>' for index, name in enumerate(MENU))
    content = html.escape(text).replace("\n", "<br>")
    return (
        f"<!DOCTYPE html><html><head>{head}<title>Site</title><script>var a = 1;</script></head><body>"
        f"<nav><ul>{links}</ul></nav><main><p>{content}</p></main><footer>All rights reserved.</footer></body></html>"
    )


def build_warc_record(record_type, content, index=0, record_id=None, url=None):
    body = content.encode() if isinstance(content, str) else content
    headers = (
        f"WARC/1.0\r\nWARC-Type: {record_type}\r\nWARC-Target-URI: {url or f'page-{index}'}\r\n"
        f"WARC-Record-ID: {record_id or f'<urn:{index}>'}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return headers.encode() + body + b"\r\n\r\n"


def build_warc_response(body, status="200 OK", headers=("Content-Type: text/html",), record_id=None):
    head = "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode()
    return build_warc_record("response", head + body, record_id=record_id, url="https://example.org/")


def build_docx(text):
    document = docx.Document()
    for line in text.split("\n"):
        document.add_paragraph(line)
    return collect_bytes(document.save)


def build_pdf(*page_texts):
    """Return a PDF file with a line of Helvetica for each line of each page's text."""
    page_references = b" ".join(b"%d 0 R" % (4 + 2 * index) for index in range(len(page_texts)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [%s] /Count %d >>" % (page_references, len(page_texts)),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for text in page_texts:
        lines = b" ".join(b"<%s> Tj T*" % line.encode("cp1252").hex().encode() for line in text.split("\n"))
        content = b"BT /F 8 Tf 10 TL 20 780 Td %s ET" % lines
        objects += [
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources << /Font << /F 3 0 R >> >> "
            b"/Contents %d 0 R >>" % (len(objects) + 2),
            b"<< /Length %d >>\nstream\n%s\nendstream" % (len(content), content),
        ]
    data, entries = bytearray(b"%PDF-1.4\n"), [b"0000000000 65535 f \n"]
    for object_number, body in enumerate(objects, 1):
        entries.append(b"%010d 00000 n \n" % len(data))
        data += b"%d 0 obj\n%s\nendobj\n" % (object_number, body)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(entries), len(data))
    return bytes(data) + b"xref\n0 %d\n" % len(entries) + b"".join(entries) + trailer


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _build_wet(records):
    pages = (("\n".join([*MENU, record["text"]]), record["id"]) for record in records)
    return b"".join(gzip.compress(build_warc_record("conversion", text, record_id=name), 1) for text, name in pages)


def _build_warc(records):
    pages = ((build_html(record["text"]).encode(), record["id"]) for record in records)
    return b"".join(gzip.compress(build_warc_response(body, record_id=name), 1) for body, name in pages)


def _build_chats(records):
    question = {"role": "user", "content": "Why?"}
    return build_json_lines(
        {"id": record["id"], "text": [question, {"role": "assistant", "content": record["text"]}]} for record in records
    )


# By file name, a function from records with `id` and `text` to the file's content.
TABLE_BUILDERS = {
    "a.jsonl": build_json_lines,
    "array.json": lambda records: json.dumps(records).encode(),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}).encode(),
    "chat.jsonl": _build_chats,
    "a.csv": build_csv,
    "utf-16.tsv": lambda records: build_csv(records, "\t", "utf-16"),
    "a.parquet": lambda records: build_parquet(pa.Table.from_pylist(records)),
    "a.parquet.gz": lambda records: gzip.compress(build_parquet(pa.Table.from_pylist(records)), 1),
    "a.arrow": lambda records: build_arrow(pa.Table.from_pylist(records)),
    "a.feather": lambda records: build_arrow(pa.Table.from_pylist(records), pa.ipc.new_file, compression="lz4"),
    "a.xlsx": lambda records: build_xlsx(texts=[["id", "text"], *(list(record.values()) for record in records)]),
    "a.warc.wet.gz": _build_wet,
    "a.warc.gz": _build_warc,
    "a.zip": lambda records: build_zip({"a.jsonl": build_json_lines(records)}),
    "a.tar.gz": lambda records: gzip.compress(build_tar({"a.jsonl": build_json_lines(records)}), 1),
}
# By extension, a function from one text to the file's content.
DOCUMENT_BUILDERS = {
    "txt": str.encode,
    "html": lambda text: build_html(text).encode(),
    "pdf": build_pdf,
    "docx": build_docx,
}
