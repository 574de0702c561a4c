from lmkiln.report.page import render


def test_a_page_extends_the_base_and_its_values_stay_text(tmp_path):
    template = tmp_path / "mine.html.jinja"
    template.write_text('{% extends "base.html.jinja" %}{% block page %}{{ note }}{% endblock %}')
    page = render(template, note="<script>")
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert page.startswith("<!doctype html>") and "default-src 'none'" in page
